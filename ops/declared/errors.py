"""Bound the error of any fp32 kernel for a graph, element by element.

No one tolerance suits every declaration: a sum may cancel, and a comparison or a rounding may go
either way. So each float64 value carries a radius, which every operation widens.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tuner.ops.core.dtypes import DTYPES
from tuner.ops.declared.evaluation import Evaluation

Ball = tuple[Tensor, Tensor | None]  # a value, and its radius unless it is exact

_ULP = DTYPES["fp32"].epsilon
_EXACT = ("min", "max", "abs", "select", "floor", "ceil", "trunc", "nearest", "round", "copysign")
_ULPS = {"add": 1, "sub": 1, "mul": 1, "to_float": 1, "div": 4, "sqrt": 4}
_FUNCTION_ULPS = 16
_ABSOLUTE = {"erf": 1e-6}  # where a kernel's approximation is not a relative one
_TINY = 2.0**-120  # below this, kernels may flush to zero


class BoundedEvaluation(Evaluation):
    cut = 0.0  # the share of a typical sum that a matrix product may lose besides

    def exact(self, tensor: Tensor) -> Ball:
        if tensor.dtype == torch.float64:  # a number, which kernels hold in fp32
            return tensor, _gap(tensor.float().double(), tensor)
        return tensor, None

    def moved(self, function: Callable[..., Tensor], *values: Ball) -> Ball:
        middles = [middle for middle, _ in values]
        if all(radius is None for _, radius in values):
            return function(*middles), None
        return function(*middles), function(*map(_radius, values))

    def applied(self, op: str, function: Callable[..., Tensor], *values: Ball) -> Ball:
        middles = [middle for middle, _ in values]
        result, radius = function(*middles), None
        ulps = (
            0 if op in _EXACT or not result.is_floating_point() else _ULPS.get(op, _FUNCTION_ULPS)
        )
        for at, (middle, own) in enumerate(values):
            if ulps == _FUNCTION_ULPS:  # a kernel may scale the argument first
                own = _radius(values[at]) + 2 * _ULP * _size(middle)
            if own is not None:
                ends = [middle ^ own] if own.dtype == torch.bool else [middle - own, middle + own]
                others = (function(*middles[:at], end, *middles[at + 1 :]) for end in ends)
                gaps = [_gap(other, result) for other in others]
                if op == "select" and at == 0:  # the other branch has an error of its own
                    either = _radius(values[1]) + _radius(values[2])
                    gaps = [torch.where(own, gaps[0] + either, gaps[0])]
                radius = _sum(radius, torch.maximum(gaps[0], gaps[-1]))
        if op in ("eq", "ne") and radius is not None:
            radius = None if middles[0] is middles[1] else _may_meet(*values)
        if op in ("and_", "or_") and result.dtype == torch.bool and radius is not None:
            radius = radius | (_radius(values[0]) & _radius(values[1]))
        if ulps:
            radius = _sum(radius, ulps * _ULP * _size(result) + _ABSOLUTE.get(op, _TINY))
        return result, radius

    def gathered(self, source: Ball, indices: Sequence[Ball]) -> Ball:
        middles = tuple(middle for middle, _ in indices)
        value = self.moved(lambda tensor: tensor[middles], source)
        doubts = [radius != 0 for _, radius in indices if radius is not None]
        if not doubts:
            return value
        wide = source[0].double()  # an index that is in doubt may give any element
        spread = (wide.amax() - wide.amin()) * sum(doubts[1:], doubts[0])
        middle = value[0].double() if value[0].is_floating_point() else value[0].long()
        return middle, _radius(value).to(middle.dtype) + spread.to(middle.dtype)

    def reduced(self, op: str, function: Callable[..., Tensor], count: int, *terms: Ball) -> Ball:
        result = function(*(middle for middle, _ in terms))
        is_exact = all(radius is None for _, radius in terms)
        if op in ("max", "min") or not result.is_floating_point():
            if is_exact:
                return result, None
            middle, radius = terms[0][0], _radius(terms[0])
            ends = (_gap(function(end), result) for end in (middle - radius, middle + radius))
            return result, torch.maximum(*ends)
        sizes = [_size(middle) for middle, _ in terms]
        most = least = function(*sizes)
        if not is_exact:
            most = function(
                *(size + _radius(term) for size, term in zip(sizes, terms, strict=True))
            )
        ulps = 8 + (math.sqrt(count) if op == "add" else count)  # roundings add up at random
        radius = (most - least).nan_to_num(math.inf) + ulps * _ULP * most + _TINY
        if self.cut and terms[1:]:
            radius = radius + self.cut * function(*map(torch.square, sizes)).sqrt()
        return result, radius


def _radius(value: Ball) -> Tensor:
    return torch.zeros_like(value[0]) if value[1] is None else value[1]


def _size(value: Tensor) -> Tensor:
    """The magnitude. An infinity or a NaN has no rounding error, so it counts as zero."""
    return value.abs().nan_to_num(0, 0)


def _sum(radius: Tensor | None, more: Tensor) -> Tensor:
    return more if radius is None else radius + more


def _gap(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.bool:
        return a ^ b
    return (a - b).abs().nan_to_num(0, math.inf) if a.is_floating_point() else (a - b).abs()


def _may_meet(*values: Ball) -> Tensor:
    """Whether two values are close enough to be equal, and in doubt enough not to be."""
    reach = _radius(values[0]) + _radius(values[1])
    return (reach != 0) & (_gap(values[0][0], values[1][0]) <= reach)
