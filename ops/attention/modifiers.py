"""In TIR: what a variant does to a score."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm.script import tirx as T

from tuner.ops.attention.scores import evaluated
from tuner.ops.attention.variant import Variant
from tuner.ops.tir.expressions import as_float

Function = Callable[..., Any]
_TYPES = {bool: "bool", int: "int32", float: "float32"}
_SERIES = (-17 / 315, 2 / 15, -1 / 3, 1)  # of tanh(x) / x in x^2, to 1e-7 up to the bound
_SERIES_BOUND = 0.2


def _tanh(x: Any, exp: Function, div: Function) -> Any:
    """A cap multiplies its error, so that is relative. It also vectorises, unlike TVM's own."""
    series = T.float32(_SERIES[0])
    for coefficient in _SERIES[1:]:
        series = series * (x * x) + T.float32(coefficient)
    far = T.float32(1) - div(T.float32(2), exp(x + x) + T.float32(1))
    return T.Select(T.abs(x) < T.float32(_SERIES_BOUND), x * series, far)


def modified(
    variant: Variant, entry: Function, heads: Any, score: Any, *places: Any,
    exp: Function = T.exp, div: Function = operator.truediv,
) -> Any:  # fmt: skip
    """`places` are the head and the two positions, in int32. `entry` reads the score table."""
    tanh = partial(_tanh, exp=exp, div=div)
    if variant.softcap:
        score = tanh(score * T.float32(1 / variant.softcap)) * T.float32(variant.softcap)
    if not variant.score_mod:
        return score

    def load(*indices: Any) -> Any:
        ends = zip(indices, (T.cast(heads, "int32"), variant.table_width), strict=True)
        return entry(*(T.min(T.max(index, 0), end - 1) for index, end in ends))

    functions: dict[str, Function] = {
        "const": lambda value: getattr(T, _TYPES[type(value)])(value), "to_float": as_float,
        "load": load, "div": div, "min": T.min, "max": T.max, "select": T.Select,
        "not": T.Not, "and_": T.And, "or_": T.Or, "eq": T.EQ, "ne": T.NE,
        "abs": T.abs, "exp": exp, "log": T.log, "sqrt": T.sqrt, "tanh": tanh,
    }  # fmt: skip
    return evaluated(variant.score_mod, functions, score, *places)
