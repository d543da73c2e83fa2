"""What contiguous and paged attention have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tuner.ops.attention import cache, variant
from tuner.ops.attention.mask import MOST_LENGTH, NO_WINDOW, parse_window
from tuner.ops.attention.variant import Variant
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Option, Tolerance
from tuner.ops.core.parsing import parse_bool
from tuner.ops.core.workload import Options, Workload

if TYPE_CHECKING:
    from torch import Generator, Tensor

MOST_DIM = 1024
_SPREAD = 3  # of the test data's scores: a few keys then stand out, and losing one shows
_MOST_BIAS = 16  # that a test's table may add to a score, or fp32 would round the score away
MASK_OPTIONS = {
    "causal": Option(False, parse_bool, "the last query is at the last valid key"),
    "window": Option(NO_WINDOW, parse_window, "a query sees only its last so many keys", int),
}


class AttentionOperator(cache.Cached):
    dtypes = FLOATS
    scalars = {"scale": 1.0}
    positive = ("scale",)

    @abstractmethod
    def sequences(self, workload: Workload) -> list[tuple[int, int, int]]:
        """The sequences that it is timed on: how many have so many queries, and so many keys."""

    def numbers(self, workload: Workload) -> Mapping[str, float]:
        return {"scale": workload.shape["dim"] ** -0.5}

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        return variant.reconciled(dtype, given)

    def flaw(self, workload: Workload) -> str | None:
        shape, stored = workload.shape, Variant.of(workload).cache
        heads, kv_heads, dim = shape["heads"], shape["kv_heads"], max(stored.dim, stored.v_dim)
        if (heads % kv_heads if kv_heads else heads) != 0:
            return f"q has {heads} heads, which is no multiple of the {kv_heads} of k and v"
        if dim > MOST_DIM:
            return f"the head size is {dim}; attention takes at most {MOST_DIM}"
        if max(shape.get("queries", shape.get("tokens", 0)), shape["keys"]) > MOST_LENGTH:
            return f"attention takes at most {MOST_LENGTH:,} queries, and as many keys"
        return stored.flaw

    def tolerance(self, workload: Workload) -> Tolerance:
        # Tensor cores take the weights in the operands' type. A score's own error, which grows
        # with the head size, comes back multiplied by v.
        rounding, dim = DTYPES[workload.dtype].epsilon, workload.shape["dim"]
        return Tolerance(rounding, 1.5 * rounding + DTYPES["fp32"].epsilon * (64 + 16 * dim**0.5))

    def fill_values(
        self, workload: Workload, given: Mapping[str, Any], generator: Generator
    ) -> None:
        """Draw q and the variant's tensors."""
        from tuner.ops.attention.reference import largest_bias

        given["q"].normal_(std=_SPREAD, generator=generator)
        for name in given.keys() & {"sinks"}:
            given[name].normal_(2 * _SPREAD, _SPREAD, generator=generator)
        for name in (name for name in cache.SCALES if name in given):
            given[name].uniform_(0.5, 1, generator=generator)
        if "score_table" in given:
            table = given["score_table"].uniform_(generator=generator)
            bias = largest_bias(Variant.of(workload), table, workload.shape["keys"])
            table *= _MOST_BIAS / max(bias, _MOST_BIAS)


def fill_cache(tensor: Tensor, is_unused: Tensor, generator: Generator) -> None:
    """Draw keys or values of any type, with NaN wherever they must not be read."""
    import torch

    values = tensor if tensor.itemsize > 1 else torch.empty_like(tensor, dtype=torch.float16)
    tensor.copy_(values.normal_(generator=generator).masked_fill_(is_unused, torch.nan))


def check_indices(name: str, tensor: Tensor, shape: tuple[int, ...], lead: str) -> None:
    import torch

    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be torch.int32 or torch.int64")
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; it must be {shape} to match {lead}"
        )
