"""Formulas, and the symbols that build one when they stand in for tensors."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

Formula = Any  # a constant, or a tuple of a function's name and its operands

X = ("input",)
_SYNONYMS = {"multiply": "mul", "truediv": "div", "true_divide": "div", "view": "reshape"}
_DEFAULTS = (
    ("inplace", False), ("approximate", "none"), ("min", None), ("largest", True),
    ("sorted", True), ("sorted", False),  # a sorted result is one that either allows
)  # fmt: skip
# The arguments that may come by position.
_KEYWORDS = {
    "chunk": ("chunks", "dim"), "gather": ("dim", "index"), "softmax": ("dim",),
    "topk": ("k", "dim", "largest", "sorted"),
    **dict.fromkeys(("max", "mean", "sum"), ("dim", "keepdim")),
}  # fmt: skip
_CASTS = ("to", "type", "float", "type_as")
_EXACT = ("indices", "bool", "invert")  # whose results are no floats
_VIEWS = ("alternate", "chunk", "expand", "transpose", "unsqueeze", "reshape", "view", "bool")
_WRITABLE = ("values", "gather", "zeros_like", "full_like")  # whose results are new tensors
FUNCTIONS = frozenset((
    *_SYNONYMS, *_KEYWORDS, "add", "bmm", "bool", "clamp", "div", "expand", "full_like", "gelu",
    "layer_norm", "linear", "masked_fill", "mul", "pow", "relu", "repeat", "reshape", "rms_norm",
    "rsqrt", "scatter", "sigmoid", "silu", "sqrt", "square", "transpose", "unsqueeze", "zeros_like",
))  # fmt: skip


class Untraceable(BaseException):
    """The code did what no formula can say. It is no `Exception`, which that code might catch."""


class Opaque:
    """A stand-in that answers no question, so that code cannot branch on it unnoticed."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Untraceable

    __bool__ = __eq__ = __ne__ = __hash__ = __repr__ = __len__ = __iter__ = _refuse
    __setattr__ = __delattr__ = _refuse


def term(function: str, *operands: Formula, **keywords: Formula) -> Formula:
    """A function of its operands, in one spelling whichever the source has."""
    function = _SYNONYMS.get(function, function)
    if function == "square" or (function == "mul" and operands[0] == operands[1]):
        return term("pow", operands[0], 2)
    if function == "div" and is_call(operands[1], "sqrt") and not keywords:
        return term("mul", operands[0], term("rsqrt", operands[1][1]))
    if function in ("add", "mul") and not keywords:
        operands = tuple(sorted(operands, key=repr))
    if function == "reshape" and is_call(operands[0], "reshape"):
        operands = operands[0][1], *operands[1:]
    if names := _KEYWORDS.get(function):
        keywords |= dict(zip(names, operands[1:], strict=False))
        operands = operands[:1] + operands[1 + len(names) :]
    if function == "topk":
        keywords.setdefault("dim", -1)
    given = sorted(pair for pair in keywords.items() if pair not in _DEFAULTS)
    return (function, *operands, *given)


def is_call(formula: Formula, *functions: str) -> bool:
    return isinstance(formula, tuple) and any(formula[:1] == (own,) for own in functions)


def parts_of(formula: Formula) -> list[Formula]:
    """The formula and all that is in it, outermost first."""
    inner = formula if isinstance(formula, tuple) else ()
    return [formula, *(part for each in inner for part in parts_of(each))]


class _Ranked(NamedTuple):
    """What `topk` and `max` return."""

    values: Symbol
    indices: Symbol


class Tape:
    """The steps that traced code took, in order, and whether it cast anything."""

    def __init__(self) -> None:
        self.steps: list[Formula] = []
        self.in_fp32: list[Formula] = []  # the steps whose results are fp32, whatever the input is
        self.has_casts = False

    def apply(self, function: str, *operands: Any, **keywords: Any) -> Any:
        if (
            "out" in keywords
            or keywords.get("inplace")
            or (function in ("silu", "relu") and operands[1:])
        ):
            raise Untraceable
        if function == "softmax" and (dtype := keywords.pop("dtype", None)) is not None:
            operands = operands[0].to(dtype), *operands[1:]
        symbols = [each for each in (*operands, *keywords.values()) if isinstance(each, Symbol)]
        formula = term(
            function, *map(_plain, operands), **{k: _plain(v) for k, v in keywords.items()}
        )
        wide = any(each.is_fp32 for each in symbols) and function not in _EXACT
        if function in _VIEWS:
            vars(symbols[0]).update(is_writable=False)
        if function in ("topk", "max"):
            both = Symbol(self, formula, wide)
            return _Ranked(self.apply("values", both), self.apply("indices", both))
        if function == "chunk":
            count = dict(formula[2:])["chunks"]
            return tuple(self.apply("piece", Symbol(self, formula, wide), i) for i in range(count))
        self.steps.append(formula)
        self.in_fp32 += [formula] * wide
        return Symbol(self, formula, wide, function in _WRITABLE)


class _OwnType(Opaque):
    """The dtype of the input and the weights, whichever that is."""


OWN_TYPE = _OwnType()


class Symbol(Opaque):
    """A tensor, which has either the input's dtype or fp32. Casts between the two leave no term."""

    tape: Tape
    formula: Formula
    is_fp32: bool
    is_writable: bool  # whether no other tensor can share its memory

    def __init__(
        self, tape: Tape, formula: Formula, is_fp32: bool = False, is_writable: bool = False
    ) -> None:
        vars(self).update(tape=tape, formula=formula, is_fp32=is_fp32, is_writable=is_writable)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", *_CASTS) and is_call(self.formula, *_EXACT):
            raise Untraceable
        if name == "scatter_":
            return partial(self._write, "scatter")
        if name == "dtype":
            return torch.float32 if self.is_fp32 else OWN_TYPE
        if name in _CASTS:
            return self._cast
        if name in FUNCTIONS:
            return partial(self.tape.apply, name, self)
        raise Untraceable

    def _cast(self, dtype: Any = torch.float32) -> Symbol:
        dtype = dtype.dtype if isinstance(dtype, Symbol) else dtype
        if dtype is not torch.float32 and dtype is not OWN_TYPE:
            raise Untraceable
        self.tape.has_casts = True
        vars(self).update(is_writable=False)  # a cast may return the tensor itself
        return Symbol(self.tape, self.formula, dtype is torch.float32)

    def _write(self, function: str, *operands: Any) -> Symbol:
        if not self.is_writable:
            raise Untraceable
        vars(self).update(formula=self.tape.apply(function, self, *operands).formula)
        return self

    def __getitem__(self, key: Any) -> Any:
        """Only every other column can be said."""
        for first, start in ((0, None), (0, 0), (1, 1)):
            if key == (..., slice(start, None, 2)):
                return self.tape.apply("alternate", self, first)
        raise Untraceable

    def __add__(self, other: Any) -> Any:
        return self.tape.apply("add", self, other)

    def __mul__(self, other: Any) -> Any:
        return self.tape.apply("mul", self, other)

    def __truediv__(self, other: Any) -> Any:
        return self.tape.apply("div", self, other)

    def __pow__(self, other: Any) -> Any:
        return self.tape.apply("pow", self, other)

    def __invert__(self) -> Any:
        return self.tape.apply("invert", self)

    def __itruediv__(self, other: Any) -> Any:
        return self._write("div", other)

    __radd__, __rmul__ = __add__, __mul__
    __iadd__ = __imul__ = __ipow__ = Opaque._refuse


def is_constant(value: Any) -> bool:
    """Whether a value can never change."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)


def _plain(operand: Any) -> Formula:
    if isinstance(operand, Symbol):
        return operand.formula
    if not is_constant(operand):
        raise Untraceable
    return operand
