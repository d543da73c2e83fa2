"""Test data for a declared operator, and what a kernel must give for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tuner.ops.core.dtypes import DTYPES, parse_dtype
from tuner.ops.declared.errors import BoundedEvaluation
from tuner.ops.declared.evaluation import Evaluation, rounded
from tuner.ops.declared.graph import Graph, Parameter, kind_of
from tuner.ops.declared.nodes import loads, size_of, walk

_RADII = WeakTensorKeyDictionary()  # of each expected result, for as long as that is held
_FP8_CUT = 2.0**-7  # Hopper's tensor cores keep only 14 bits of each partial sum of fp8


def excusing(output: Tensor, expected: Tensor) -> Tensor:
    """An expected result, with a kernel's own elements wherever rounding may have given those."""
    if expected not in _RADII:  # an operator's own reference, which comes with a tolerance
        return expected
    radius, got, dtype = _RADII[expected], output.double(), parse_dtype(output.dtype)
    ends = (expected + sign * (0 if radius is None else radius) for sign in (-1, 1))
    low, high = (rounded(end, dtype).double() for end in ends)
    return torch.where((low <= got) & (got <= high), got, expected)


@dataclass(frozen=True)
class Verifier:
    graph: Graph
    sizes: Mapping[str, int]
    reference: Callable[..., Any] | None
    weights: Sequence[Parameter] = ()  # of a product
    fast_accum: bool = False  # whether its partial sums may run the whole length of K

    def fill(self, inputs: Sequence[Any], generator: Generator) -> None:
        """Draw normal values, or positive ones if those give fewer NaNs, as under a logarithm."""
        state, faults = generator.get_state(), []
        for is_positive in (False, True):
            self._draw(inputs, generator.set_state(state), is_positive)
            results = Evaluation(self.graph, self.sizes, inputs, torch.float32).results()
            faults.append(sum(int(result.isnan().sum()) for result in results))
            if not faults[-1]:
                return
        if faults[0] <= faults[1]:
            self._draw(inputs, generator.set_state(state), False)

    def expected(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        evaluation = BoundedEvaluation(self.graph, self.sizes, inputs, torch.float64)
        evaluation.cut = _FP8_CUT * any(own.dtype == "fp8" for own in self.weights)
        if self.fast_accum:  # as much as a GEMM is allowed
            evaluation.cut *= max(self.weights[0].sized(self.sizes)[1] / 512, 1)
        bounded = evaluation.results()
        results = self._referred(inputs) if self.reference else [value for value, _ in bounded]
        expected = tuple(result.to(torch.float64, copy=True) for result in results)
        for result, (_, radius) in zip(expected, bounded, strict=True):
            _RADII[result] = radius
        return expected

    def _referred(self, inputs: Sequence[Any]) -> list[Tensor]:
        """The user's reference, on float64 and int64 tensors."""
        assert self.reference
        try:
            found = self.reference(*map(_widened, self.graph.inputs, inputs))
        except Exception as error:
            raise ValueError(f"the reference, given float64 tensors, raised {error!r}") from error
        results = [found] if isinstance(found, Tensor) else list(found)
        shapes = [own.sized(self.sizes) for own in self.graph.results]
        given = [tuple(result.shape) or (1,) for result in results]
        if given != shapes:
            raise ValueError(f"the reference gives shapes {given}, and the declaration {shapes}")
        return [result.reshape(shape) for result, shape in zip(results, shapes, strict=True)]

    def _draw(self, inputs: Sequence[Any], generator: Generator, is_positive: bool) -> None:
        for own, tensor in zip(self.graph.inputs, inputs, strict=True):
            if not own.shape:
                continue
            if kind_of(own.dtype) == "int":
                tensor.random_(*self._range(own), generator=generator)
                continue
            values = torch.randn(tensor.shape, generator=generator, device=tensor.device)
            if own in self.weights:  # so that the sums have unit variance
                values /= math.sqrt(tensor.shape[1])
            tensor.copy_(values.sigmoid() if is_positive else values)

    def _range(self, own: Parameter) -> tuple[int, int]:
        """Integers that index a tensor are drawn inside it. Others may be positions, or codes."""
        nodes = walk(*(stage.body for stage in self.graph.stages))
        extents = [
            size_of(node.args[1], self.sizes)
            for node in nodes
            if node.op == "clamp" and any(load.tag == own.name for load in loads(node.args[0]))
        ]
        high = min(extents) if extents else max(self.sizes.values())
        most = 2 ** (DTYPES[own.dtype].bits - 1) - 1
        if own.dtype in ("int8", "uint8") and not extents:
            return (-most, most) if own.dtype == "int8" else (0, 256)
        return 0, min(max(high, 1), most)


def _widened(own: Parameter, value: Any) -> Any:
    is_int = kind_of(own.dtype) == "int"
    if not own.shape:
        return int(value) if is_int else value
    wide = value.long() if is_int else value.double()
    return wide[0] if own.has_no_dimensions else wide
