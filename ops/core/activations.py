"""The activations in torch. `tir.expressions.activate` has the same ones in TIR."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def activated(y: Tensor, name: str) -> Tensor:
    from torch.nn import functional

    if name.startswith("gelu"):
        return functional.gelu(y, approximate="tanh" if name == "gelu_tanh" else "none")
    return y if name == "none" else functional.relu(y) if name == "relu" else functional.silu(y)
