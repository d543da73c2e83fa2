"""A step of a decoder like Llama's, in as few launches as our fused operators allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tuner.api.operators import (
    append_kv,
    rms_norm,
    rms_norm_quantize,
    swiglu,
    swiglu_quantize,
)
from tuner.integrations.engine.products import Product, call

_MOST_IN_ONE = 64  # tokens for which RoPE and the write to the cache are faster as one launch


class Norm(NamedTuple):
    gain: Tensor
    eps: float


class Cache(NamedTuple):
    """A layer's pages, and this step's slots in them."""

    keys: Tensor
    values: Tensor
    slots: Tensor


@dataclass
class Layer:
    attention_norm: Norm
    qkv: Product
    heads: tuple[int, int, int]  # of q, k and v
    head_norms: tuple[Norm, Norm] | None  # of q and k
    cache: Callable[[int], Cache]  # for so many tokens
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    out: Product
    mlp_norm: Norm
    gate_up: Product | None = None
    down: Product | None = None
    experts: Callable[[Tensor], Tensor] | None = None  # in place of those two


@dataclass
class Decoder:
    layers: Sequence[Layer]
    last_norm: Norm
    angles: Tensor  # for each position, the cosines and then the sines of a whole head
    on_hopper: bool  # elsewhere no kernel gates a sparse weight

    def run(self, x: Tensor, positions: Tensor) -> Tensor:
        """From the tokens' embeddings to their last hidden states."""
        is_apart = len(x) > _MOST_IN_ONE or self.layers[0].head_norms is not None
        angles = self.angles.index_select(0, positions)
        if is_apart:  # as wide as a head
            angles = angles.view(len(x), 2, 1, -1).expand(-1, -1, 2, -1).reshape(1, len(x), -1)
        cos, sin = angles.chunk(2, -1)
        turn, residual = _Turn(cos, sin, is_apart), None
        for layer in self.layers:
            x, residual = _fused(layer, x, residual, turn, self.on_hopper)
        return _normed(self.last_norm, x, residual, None)[0]


class _Turn(NamedTuple):
    cos: Tensor
    sin: Tensor
    is_apart: bool


def _fused(
    layer: Layer, x: Tensor, residual: Tensor | None, turn: _Turn, on_hopper: bool
) -> tuple[Tensor, Tensor]:
    """The last product's result, and the residual that has yet to be added to it."""
    x, scale, residual = _normed(layer.attention_norm, x, residual, layer.qkv)
    x = _multiplied(layer.out, _attended(layer, layer.qkv(x, scale), turn))
    x, scale, residual = _normed(layer.mlp_norm, x, residual, layer.gate_up)
    if layer.experts:
        return layer.experts(x), residual
    down = layer.down
    assert layer.gate_up and down
    if layer.gate_up.can_gate and (on_hopper or not layer.gate_up.is_sparse):
        return _multiplied(down, layer.gate_up.gated(x, scale)), residual
    gate, up = layer.gate_up(x, scale).chunk(2, -1)
    if down.takes_codes:
        return down(*swiglu_quantize(gate, up, down.codes, scale=down.input_scale)), residual
    return down(swiglu(gate, up)), residual


def _multiplied(product: Product, x: Tensor) -> Tensor:
    return product(*product.quantized(x)) if product.takes_codes else product(x)


def _normed(
    norm: Norm, x: Tensor, residual: Tensor | None, reader: Product | None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`x + residual` after the norm, as its reader takes it; its scale; and that sum itself."""
    if reader and reader.takes_codes:
        codes, scale, *total = rms_norm_quantize(
            x, *norm, reader.codes, residual=residual, scale=reader.input_scale
        )
        return codes, scale, total[0] if total else x
    if residual is None:
        return rms_norm(x, *norm), None, x
    y, residual = rms_norm(x, *norm, residual=residual)
    return y, None, residual


def _attended(layer: Layer, qkv: Tensor, turn: _Turn) -> Tensor:
    q, k, v = qkv.view(len(qkv), sum(layer.heads), -1).split_with_sizes(layer.heads, 1)
    keys, values, slots = layer.cache(len(qkv))
    if turn.is_apart:
        norms = layer.head_norms or (None, None)
        formula = ",".join(_turned(at, own, q.shape[2]) for at, own in enumerate(norms))
        gains: Any = {f"c{at}": own.gain for at, own in enumerate(norms) if own}
        q, k = call(
            "fused_heads", {"formula": formula}, q=q[None], k=k[None], t0=turn.cos, t1=turn.sin,
            **gains,
        )  # fmt: skip
        q, k = q[0], k[0]
        append_kv(k, v, keys, values, slots)
    else:
        q = call(
            "rope_append_kv", {}, q=q, cos=turn.cos, sin=turn.sin, k=k, v=v, k_cache=keys,
            v_cache=values, slots=slots,
        )  # fmt: skip
    return layer.attend(q, k, v).view(len(q), -1)


def _turned(at: int, norm: Norm | None, dim: int) -> str:
    """The formula of q or of k: any norm of each head, and then RoPE by halves."""
    own = first = "qk"[at]
    if norm:
        first, own = f"(s{at}:=c{at}*({own}*rsqrt(mean({own}*{own})+{norm.eps})))", f"s{at}"
    return f"{first}*t0+cat(-{own}[{dim // 2}:{dim}],{own}[0:{dim // 2}])*t1"
