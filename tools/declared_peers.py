"""The operators of `examples/operators.py` as a torch user would write them, and their sizes."""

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


def shapes(name: str, target: str) -> list[tuple[int, ...]]:
    """A size for decoding, and one for a prefill."""
    hidden, inner, vocab, many = (
        (4096, 14336, 128256, 2048) if target == "cuda" else (2048, 5632, 32000, 256)
    )
    others = {
        "geglu": (inner,), "add_gemma_norm": (hidden,), "qk_norm": (32, 128),
        "scaled_embedding": (vocab, hidden), "average_pool": (112, 112),
        "linear_gelu_add": (hidden, hidden), "gated_linear": (inner, hidden),
    }  # fmt: skip
    return [(rows, *others.get(name, (vocab,))) for rows in (8, many)]
