"""Each operator's public function."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tuner.ops import OPERATORS
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.runtime.arguments import Options, as_number
from tuner.runtime.dispatch import DISPATCHER

_call: Callable[..., Tensor] = DISPATCHER.call
_call_for_pair: Callable[..., tuple[Tensor, Tensor]] = DISPATCHER.call


def gemm(
    x: Tensor,
    w: Tensor | LowBitWeight | PrepackedWeight | QuantWeight | SparseWeight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    x_scale: Tensor | float | None = None,
    w_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | str | None = None,
    fast_accum: bool = False,
    allow_tf32: bool = False,
    lifted: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ w.T * scales + bias) + residual`, by the fastest kernel in the database.

    x is [..., K], w is [N, K], bias is [N] and the result is [..., N], as in
    `torch.nn.functional.linear`. With `out`, the result is written there.

    x and w share a type: bf16, fp16, fp32, fp8 (e4m3), int8 or fp4. The last three take scales:
    one for the tensor, one for each row or, for fp8, [..., K/128] and [N/128, K/128] for blocks.
    `fast_accum` lets fp8 sums stay in the tensor cores' 14 bits, and `allow_tf32` lets fp32
    operands be rounded to TF32.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "swiglu". The last takes w's rows in
    pairs of a gate and an up row, so the result has N / 2 columns. `residual` is like the result.

    w may come from `prepack`, `sparsify` or `quantize`. `lifted` says that x comes from
    `quantize_rows(lift=w.pattern)`.
    """
    if type(w) is LowBitWeight and w.order is not None:
        x, w = w.gathered(x), w.in_order
    if x_scale is not None or w_scale is not None:
        x_scale, w_scale = _as_tensor(x_scale, x), _as_tensor(w_scale, x)
        if out_dtype is None and isinstance(out, Tensor):
            out_dtype = out.dtype
    options: Options = ()
    if activation is not None or out_dtype is not None or fast_accum or allow_tf32 or lifted:
        options = (
            ("activation", activation), ("out_dtype", out_dtype),
            ("fast_accum", fast_accum), ("allow_tf32", allow_tf32), ("lifted", lifted),
        )  # fmt: skip
    return _call(OPERATORS["gemm"], (x, w, bias, x_scale, w_scale, residual), out, options)


def gated_gemm(
    x: Tensor, gate: Tensor, up: Tensor, activation: str = "silu", *, out: Tensor | None = None
) -> Tensor:
    """`activation(x @ gate.T) * (x @ up.T)` in one kernel, which reads both weights where they lie.

    x is [..., K] and the weights are [N, K]. `activation` is "silu", "gelu", "gelu_tanh" or "relu".
    """
    return _call(OPERATORS["gated_gemm"], (x, gate, up), out, (("activation", activation),))


def quantize_rows(
    x: Tensor,
    dtype: torch.dtype | str,
    group_size: int | None = None,
    scale: Tensor | float | None = None,
    *,
    lift: str | None = None,
) -> tuple[Tensor, Tensor]:
    """fp8, int8 or fp4 codes for x [..., K], and the scales that turn them back into x.

    The scales are fp32: [..., 1], or [..., K / group_size] rounded up. A `scale` that is given, for
    the tensor or for each row, is used instead and returned. fp4 codes are [..., K / 2] pairs.

    With `lift`, the codes are laid out for a weight of that sparsity, and `gemm(lifted=True)`.
    """
    return _quantized("quantize_rows", (x,), dtype, group_size, scale, lift)


def swiglu_quantize(
    gate: Tensor,
    up: Tensor,
    dtype: torch.dtype | str = "fp8",
    group_size: int | None = None,
    *,
    scale: Tensor | float | None = None,
    lift: str | None = None,
) -> tuple[Tensor, ...]:
    """`quantize_rows(silu(gate) * up, dtype, ...)` in one kernel, for fp8 or int8."""
    return _quantized("swiglu_quantize", (gate, up), dtype, group_size, scale, lift)


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    dtype: torch.dtype | str = "fp8",
    group_size: int | None = None,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    scale: Tensor | float | None = None,
    lift: str | None = None,
) -> tuple[Tensor, ...]:
    """`quantize_rows(rms_norm(x, weight, eps), dtype, ...)` in one kernel, for fp8 or int8.

    With a `residual`, it normalises `x + residual`, and that sum follows the codes and the scales.
    """
    if eps.__class__ is not float or weight_offset.__class__ is not float:
        eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    arguments = x, weight, eps, residual, weight_offset
    return _quantized("rms_norm_quantize", arguments, dtype, group_size, scale, lift)


def _quantized(
    name: str, arguments: tuple[Any, ...], dtype: Any, group_size: Any, scale: Any, lift: Any
) -> tuple[Any, ...]:
    """A scale that is given takes the place of computed ones among the results."""
    if isinstance(scale, int | float) and not 0 < scale < torch.inf:
        raise ValueError(f"scale is {scale}; it must be above zero and finite")
    given = _as_tensor(scale, arguments[0])
    options = ("out_dtype", dtype), ("group_size", group_size), ("lift", lift)
    results: Any = _call(OPERATORS[name], (*arguments, given), None, options)
    if given is None:
        return tuple(results)
    codes, *others = [results] if isinstance(results, Tensor) else results
    return codes, given, *others


def _as_tensor(scale: Any, beside: object) -> Any:
    """Anything but a number is left for dispatch to check."""
    if isinstance(scale, int | float) and isinstance(beside, Tensor):
        return torch.full((1,), scale, dtype=torch.float32, device=beside.device)
    return scale


def quant_gemv(x: Tensor, w: QuantWeight, *, out: Tensor | None = None) -> Tensor:
    """`x @ w.T` for x [..., K] in bf16, fp16 or fp32, without ever decoding w in memory.

    As in ggml, x is first rounded to int8, with a scale for each 32 values. Kernels are fastest up
    to 16 rows.
    """
    return _call(OPERATORS["quant_gemv"], (x, w), out)


def dequantize(
    w: QuantWeight, dtype: torch.dtype | str | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The values of w, as [N, K]. They are in `dtype`, or else that of `out`, or else fp32."""
    dtype = getattr(out, "dtype", torch.float32) if dtype is None else dtype
    return _call(OPERATORS["dequantize"], (w,), out, (("dtype", dtype),))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    window: int | None = None,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    score_mod: str | None = None,
    score_table: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v`, for tensors of [batch, heads, seq, dim].

    k and v may have fewer heads than q. A sequence's keys j count for `kv_starts <= j < kv_lens`.
    With `causal`, the last query sees up to the last of those, and each before it one fewer. A
    query sees only the last `window` of its keys, and one that sees none gives zeros.
    `key_mask` [batch, keys] also hides the keys where it is false.

    Scaled scores are capped by `softcap * tanh(s / softcap)`, and then changed by `score_mod`,
    which may read `score_table`. `sinks` [heads] join the softmax, but have no value. v may have
    another dim than k. Both may be fp8, with a scale for the tensor or for each of their heads.
    """
    variant = sinks, *_cache_scales(q, k_scale, v_scale), score_table
    arguments = q, k, v, _softmax_scale(q, scale), kv_starts, kv_lens, key_mask, *variant
    options = _attention_options(causal, window, softcap, score_mod)
    return _call(OPERATORS["attention"], arguments, out, options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    q_starts: Tensor | None = None,
    causal: bool = True,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    score_mod: str | None = None,
    score_table: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`attention` for q [tokens, heads, dim], over caches of [pages, page, kv_heads, dim].

    Sequence b has `kv_lens[b]` keys, in the pages that `block_table[b]` lists. Its queries are the
    tokens from `q_starts[b]` to `q_starts[b + 1]` or, without `q_starts`, token b alone.
    """
    variant = sinks, *_cache_scales(q, k_scale, v_scale), score_table
    arguments = q, k_cache, v_cache, block_table, kv_lens, _softmax_scale(q, scale), q_starts
    options = _attention_options(causal, window, softcap, score_mod)
    return _call(OPERATORS["paged_attention"], (*arguments, *variant), out, options)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Write k and v [tokens, kv_heads, dim] to caches of [pages, page, kv_heads, dim].

    A token's slot is `page number * page + place in the page`, and a negative one is skipped. An
    fp8 cache gets each value divided by its scale.
    """
    scales = _cache_scales(k, k_scale, v_scale)
    _call(OPERATORS["append_kv"], (k, v, k_cache, v_cache, slots, *scales), None)


def _cache_scales(beside: Tensor, k_scale: Any, v_scale: Any) -> tuple[Any, Any]:
    if k_scale is None and v_scale is None:
        return None, None
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if isinstance(scale, int | float):
            as_number(name, scale, positive=True)
    return _as_tensor(k_scale, beside), _as_tensor(v_scale, beside)


def _softmax_scale(q: Tensor, scale: float | None) -> float:
    if scale is None:  # a q that is no tensor is refused later
        scale = max([1, *map(int, getattr(q, "shape", ())[-1:])]) ** -0.5
    return as_number("scale", scale, positive=True)


def _attention_options(causal: bool, window: Any, softcap: Any, score_mod: Any) -> Options:
    options: Options = ("causal", causal), ("window", window)
    if softcap is not None or score_mod is not None:
        softcap = softcap if softcap is None else as_number("softcap", softcap)
        options += ("softcap", softcap), ("score_mod", score_mod)
    return options


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """q and k [tokens, heads, dim], each turned by the angles of cos and sin [tokens, r / 2].

    The first r values of a head are turned in pairs: one from each half of them or, if
    `interleaved`, two neighbours. k may have fewer heads, and the tokens may be several dimensions.
    """
    return _call_for_pair(
        OPERATORS["rope"], (q, k, cos, sin), None, (("interleaved", interleaved),)
    )


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _call(OPERATORS["silu"], (x,), out)


def gelu(x: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.gelu`; `approximate` is "none" or "tanh"."""
    return _call(OPERATORS["gelu"], (x,), out, (("approximate", approximate),))


def swiglu(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. The two halves of one tensor, from `chunk(2, -1)`, are read in place."""
    return _call(OPERATORS["swiglu"], (gate, up), out)


def add(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x + y`, of one shape."""
    return _call(OPERATORS["add"], (x, y), out)


def axpy(a: float, x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * x + y`, for a number and two tensors of one shape."""
    return _call(OPERATORS["axpy"], (a if a.__class__ is float else as_number("a", a), x, y), out)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
) -> Any:
    """`x / sqrt(mean(x^2) + eps) * (weight + weight_offset)`, over the last dimension.

    With a `residual`, it returns `(rms_norm(x + residual), x + residual)`.
    """
    if eps.__class__ is not float or weight_offset.__class__ is not float:
        eps, weight_offset = as_number("eps", eps), as_number("weight_offset", weight_offset)
    return _call(OPERATORS["rms_norm"], (x, weight, eps, residual, weight_offset), out)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.layer_norm` over the last dimension."""
    eps = eps if eps.__class__ is float else as_number("eps", eps)
    return _call(OPERATORS["layer_norm"], (x, weight, bias, eps), out)


def softmax(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Over the last dimension."""
    return _call(OPERATORS["softmax"], (x,), out)


def dot(x: Tensor, y: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The dot product of two vectors, as a tensor of their type with no dimensions."""
    return _call(OPERATORS["dot"], (x, y), out)


def topk_gating(
    logits: Tensor,
    k: int,
    renormalize: bool = False,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """For logits [..., experts]: the k largest of their scores in fp32, and int32 indices.

    Both are [..., k], the best first. `scoring` is "softmax" or "sigmoid". `bias` is added to the
    scores only to choose, and only the best `top_groups` of the `groups` may be chosen from.
    With `renormalize`, each token's weights sum to one, before `scale` multiplies them.
    """
    options: Options = (("k", k if k.__class__ is int else _as_k(k)), ("renormalize", renormalize))
    if scoring != "softmax" or groups is not None or top_groups is not None or scale is not None:
        options += ("scoring", scoring), ("groups", groups), ("top_groups", top_groups)
        options += (("scale", scale if scale is None else as_number("scale", scale)),)
    return _call_for_pair(OPERATORS["topk_gating"], (logits, bias), None, options)


def grouped_gemm(
    x: Tensor,
    w: Tensor | ExpertsWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    w_scale: Tensor | None = None,
    transposed: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`x[start:end] @ w[e].T + bias[e]` for each group e, whose end is `offsets[e]`.

    x is [rows, K], and w is [E, N, K], or [E, K, N] if it is `transposed`. The rows that follow
    the last group are zero. w may be quantised or 2:4, as in `moe`.
    """
    options = (("transposed", transposed),)
    return _call(OPERATORS["grouped_gemm"], (x, w, offsets, bias, w_scale), out, options)


def moe(
    x: Tensor,
    gate_up: Tensor | ExpertsWeight,
    down: Tensor | ExpertsWeight,
    weights: Tensor,
    ids: Tensor,
    activation: str = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    transposed: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """For each token of x [..., H], the sum of its experts' MLPs, each times its weight.

    gate_up is [E, 2I, H] with the gate first, or [E, I, H] for experts with no gate, and down is
    [E, H, I]. `weights` and `ids` are [..., k]. An id outside 0..E-1 adds nothing.

    Both weights have x's type, or come from `quantize` or `sparsify`, or are fp8 or int8 with their
    scales: [E], [E, N] or, for fp8, [E, N/128, K/128].
    """
    options = (
        ("activation", activation), ("interleaved", interleaved), ("transposed", transposed),
        ("limit", limit if limit is None else as_number("limit", limit, positive=True)),
    )  # fmt: skip
    arguments = x, gate_up, down, weights, ids, gate_up_bias, down_bias, gate_up_scale, down_scale
    return _call(OPERATORS["moe"], arguments, out, options)


def cosine_topk(queries: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """For queries [..., dim] and vectors [N, dim]: the k least `1 - cosine`, and int32 indices.

    Both are [..., k], nearest first; distances are fp32. A zero vector is at distance 1 from all.
    """
    return _call_for_pair(
        OPERATORS["cosine_topk"],
        (queries, vectors),
        None,
        (("k", k if k.__class__ is int else _as_k(k)),),
    )


def _as_k(k: Any) -> int:
    try:
        return operator.index(k)
    except TypeError:
        raise TypeError(f"k must be an int, not {k!r}") from None
