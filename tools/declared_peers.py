"""Declared operators as a torch user would write them, and their sizes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _geglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.gelu(gate) * up


def _add_gemma_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    normed = functional.rms_norm(total.float(), x.shape[-1:], 1 + weight.float(), 1e-6)
    return normed.to(x.dtype), total


PEERS: dict[str, Callable[..., Any]] = {
    "geglu": _geglu,
    "soft_cap": lambda x, cap: cap * torch.tanh(x / cap),
    "add_gemma_norm": _add_gemma_norm,
    "qk_norm": lambda x, w: functional.rms_norm(x, x.shape[-1:], w, 1e-6),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": lambda x, target: functional.cross_entropy(
        x.float(), target, reduction="none"
    ),
    "scaled_embedding": lambda ids, table: table[ids] * math.sqrt(table.shape[1]),
    "average_pool": lambda x: functional.avg_pool2d(x, 2),
    "linear_gelu_add": lambda x, w, residual: functional.gelu(x @ w.T) + residual,
    "gated_linear": lambda x, gate, up: functional.silu(x @ gate.T) * (x @ up.T),
}


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def turned(x: Tensor) -> Tensor:
        a, b, c, s = *x.chunk(2, -1), cos[:, None], sin[:, None]
        return torch.cat((a * c - b * s, b * c + a * s), -1)

    return turned(q), turned(k)


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = (x.float().abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-126)
    return (x / scale).to(torch.float8_e4m3fn), scale


# Our own operators that have nothing but a declaration.
BUILT_IN_PEERS: dict[str, Callable[..., Any]] = {
    "rope": _rope,
    "gated_gemm": PEERS["gated_linear"],
    "swiglu_quantize": lambda gate, up: _quantized(functional.silu(gate) * up),
    "rms_norm_quantize": lambda x, w, eps, _: _quantized(functional.rms_norm(x, w.shape, w, eps)),
}


def shapes(name: str, target: str, ragged: bool = False) -> list[tuple[int, ...]]:
    """A size for decoding, and one for a prefill. If `ragged`, the last size is odd."""
    hidden, inner, vocab, many = (
        (4096, 14336, 128256, 2048) if target == "cuda" else (2048, 5632, 32000, 256)
    )
    others = {
        "geglu": (inner,), "add_gemma_norm": (hidden,), "qk_norm": (32, 128),
        "scaled_embedding": (vocab, hidden), "average_pool": (112, 112),
        "linear_gelu_add": (hidden, hidden), "gated_linear": (inner, hidden),
        "rope": (32, 8, 128, 64), "gated_gemm": (inner, hidden), "swiglu_quantize": (inner,),
        "rms_norm_quantize": (hidden,),
    }  # fmt: skip
    *middle, last = others.get(name, (vocab,))
    return [(rows, *middle, last - ragged) for rows in (8, many)]
