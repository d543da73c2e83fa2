"""An embedding whose table stays packed."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from tuner.nn.holder import Holder
from tuner.ops.weights.ggml.weight import QuantWeight


class Embedding(Holder):
    """Rows of a table in one of ggml's formats, decoded as they are looked up."""

    weight: QuantWeight

    def __init__(self, weight: QuantWeight, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        if not isinstance(weight, QuantWeight):
            raise TypeError(f"weight must be a QuantWeight, not {type(weight).__name__}")
        self.weight, self.dtype = weight, dtype
        self.num_embeddings, self.embedding_dim = weight.shape
        self.register_buffer("weight_scale", None)

    def forward(self, input: Tensor) -> Tensor:
        return self.weight.rows(input).to(self.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, weight={self.weight}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)
