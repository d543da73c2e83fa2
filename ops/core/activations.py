"""The activations in torch. `tir.expressions.activate` has the same ones in TIR."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def activated(y: Tensor, name: str) -> Tensor:
    from torch.nn.functional import gelu, relu, silu

    tanh = partial(gelu, approximate="tanh")
    result: Tensor = {"relu": relu, "gelu": gelu, "gelu_tanh": tanh, "silu": silu}[name](y)  # type: ignore[operator]
    return result
