"""torch's attention as an op of our own, before tracing turns it into one device's kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn.functional import scaled_dot_product_attention

from tuner.frontend.graph.values import is_dense
from tuner.ops import OPERATORS
from tuner.ops.attention.base import MOST_DIM
from tuner.ops.core.dtypes import FLOATS, find_dtype
from tuner.ops.core.inductor_internals import expression, hint
from tuner.patching.attention.ragged import attend_ragged, ragged_of, starts_of
from tuner.runtime.dispatch import DISPATCHER

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_OP = OPERATORS["attention"]
_LIBRARY = torch.library.Library("tuner", "FRAGMENT")


def _by_tokens(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    """A result that lies as [batch, queries, heads, dim], as the next layer needs."""
    batch, heads, queries, _ = q.shape
    return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, causal: bool,
    softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    if softcap is None and sinks is None:
        is_grouped = q.shape[1] != k.shape[1]
        result = scaled_dot_product_attention(
            q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=is_grouped
        )
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    scores = (q @ k.mT).float() * scale
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    scores = scores if mask is None else scores.where(mask, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights *= (scores.logsumexp(-1, True) - sinks[:, None, None]).sigmoid()
    return _by_tokens(q, k, v).copy_(weights.to(v.dtype) @ v)


def _runs(positions: Tensor) -> Tensor:
    """Number the tokens by their sequences. Outside a CUDA graph, the host finds those too."""
    runs = (positions.diff(prepend=positions[:, :1]) != 1).cumsum(1).contiguous()
    is_captured = runs.is_cuda and torch.cuda.is_current_stream_capturing()
    if not is_captured and (starts := starts_of(runs.diff() == 0)) is not None:
        runs.tuner_ragged = ragged_of(starts, starts)  # type: ignore[attr-defined]
    return runs


def _packed(q: Tensor, k: Tensor, v: Tensor, runs: Tensor, **given: Any) -> Tensor | None:
    """None if the host has found each row to be one sequence."""
    if ragged := getattr(runs, "tuner_ragged", None):
        is_plain = len(ragged.kv_lens) == len(q)
        return None if is_plain else attend_ragged(q, k, v, ragged, **given).transpose(1, 2)
    runs = runs[:, None, None]
    mask = (runs == runs.mT).tril().triu(1 - (given.pop("window") or q.shape[2]))
    k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
    return _sdpa(q, k, v, mask=mask, causal=False, **given)


def _attend(*given: Any) -> Tensor:
    arguments, options = given[: len(_OP.arguments)], given[len(_OP.arguments) : -1]
    named = tuple(zip(_OP.keywords, options, strict=True))
    if given[-1] is not None:
        every = dict((*zip(_OP.arguments, arguments, strict=True), *named))
        variant = {name: every[name] for name in ("scale", "window", "softcap", "sinks")}
        if (
            packed := _packed(every["q"], every["k"], every["v"], given[-1], **variant)
        ) is not None:
            return packed
    out: Tensor = DISPATCHER.call(_OP, arguments, _by_tokens(*arguments), named)
    return out


def _defined(name: str, function: Any, fake: Any, *arguments: str) -> Any:
    _LIBRARY.define(f"{name}({', '.join(arguments)}) -> Tensor")
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuner::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tuner, name).default


_HEADS = "Tensor q, Tensor k, Tensor v, float scale"
RUNS = _defined("_sequences", _runs, lambda t: t.new_empty(t.shape, dtype=torch.int64), "Tensor t")
SDPA = _defined(  # it runs on torch, if it stays
    "_sdpa", _sdpa, _by_tokens, _HEADS, "Tensor? mask, bool causal, float? softcap, Tensor? sinks"
)
ATTEND = _defined(
    "_attend", _attend, _by_tokens, _HEADS, *(f"Tensor? {name}" for name in _OP.optional),
    *(f"{kind.__name__}? {name}" for name, kind in _OP.keywords.items()), "Tensor? runs",
)  # fmt: skip


def mark_attention(module: GraphModule) -> None:
    """In the graph that Dynamo gives, replace each call that `tuner.attention` may stand for."""
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        replace_attention(node, dict(zip(_NAMES, node.args, strict=False)) | dict(node.kwargs))
    module.recompile()


def replace_attention(node: Node, given: dict[str, Any]) -> bool:
    """`given` has torch's arguments for what the node computes, and any `softcap` and `sinks`."""
    if not _is_plain(node, given):
        return False
    graph, tensors = node.graph, [given[name] for name in _NAMES[:3]]
    scale = given.get("scale") or int(_example(tensors[0]).shape[3]) ** -0.5
    mask, causal = given.get("attn_mask"), given.get("is_causal", False)
    with graph.inserting_before(node):
        variant = given.get("softcap"), given.get("sinks")
        new = graph.call_function(SDPA, (*tensors, scale, mask, causal, *variant))
        new.meta = dict(node.meta)
        if not _lies_by_tokens(_example(node)):  # a view of it may rely on its strides
            new = graph.call_method("contiguous", (new,))
            new.meta = dict(node.meta)
    node.replace_all_uses_with(new)
    graph.erase_node(node)
    return True


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _lies_by_tokens(tensor: Tensor) -> bool:
    return is_dense(tensor, (0, 2, 1, 3))


def _is_plain(node: Node, given: dict[str, Any]) -> bool:
    result, mask, scale = _example(node), _example(given.get("attn_mask")), given.get("scale")
    tensors = [_example(given[name]) for name in _NAMES[:3]]
    if not all(t.dim() == 4 and t.dtype == result.dtype and not t.is_nested for t in tensors):
        return False
    if not all(hasattr(t, "fake_mode") and all(map(hint, t.shape)) for t in tensors):
        return False
    for tensor in tensors:  # a kernel is built for its heads, so a guard makes them constants
        int(tensor.shape[1]), int(tensor.shape[3])
    # A growing cache has a symbol for each tensor's length. Comparing them makes them one.
    lengths = [tensors[2].shape[2], *(mask.shape[-1:] if mask is not None else ())]
    if not all(hint(own) == 1 or (hint(own) and own == tensors[1].shape[2]) for own in lengths):
        return False
    q, k, v = ([*map(expression, t.shape)] for t in tensors)
    return bool(
        find_dtype(result.dtype) in FLOATS
        and result.device.type in ("cpu", "cuda")
        and (k[:3] == v[:3] and (q[0], q[3]) == (k[0], k[3]))
        and max(q[3], v[3]) <= MOST_DIM
        and q[1] % k[1] == 0
        and not given.get("dropout_p")
        and isinstance(given.get("is_causal", False), bool)
        and (scale is None or (isinstance(scale, float) and 2.0**-100 < scale < 2.0**100))
        and (mask is None or (mask.dtype == torch.bool and (1, 1, 1, *mask.shape)[-3] == 1))
        and (_lies_by_tokens(result) or is_dense(result, range(4)))
    )
