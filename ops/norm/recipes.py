"""The arithmetic of the row operators, as passes that any kernel can run.

A pass reduces terms of each value, and turns the totals into one number for the row. Later passes,
and the result, may use the earlier numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm.script import tirx as T

# The norms work on values times this, whose sums and differences cannot overflow.
_SMALL = 2.0**-20
_TINY = 2.0**-60  # a further factor, for rows whose squares do overflow


@dataclass
class Row:
    """What a recipe may know of its row, all in fp32."""

    width: Any
    first: Any  # the row's first value
    eps: Any
    exp: Callable[[Any], Any]
    numbers: list[Any] = field(default_factory=list)  # of the passes so far


@dataclass(frozen=True)
class Pass:
    reducer: str  # sum or max
    terms: Sequence[Callable[[Any], Any]]
    number: Callable[..., Any]  # takes the row and each term's total
    update: Callable[[Row, Any], Any] = lambda row, value: value  # applied first, and lasting
    keeps: bool = False  # whether the updated values are dearer to compute again than to store
    # Takes the first term's total, and says whether `number` will ignore the second's.
    suffices: Callable[[Any], Any] | None = None
    # For the online form of a second pass: a term's total over `count` values, once the first
    # pass's number has moved. It takes the row, the term, the total, the count, and old less new.
    rebase: Callable[..., Any] | None = None


def _squares(update: Callable[[Row, Any], Any], rebase: Callable[..., Any] | None = None) -> Pass:
    """A pass that sums squares. Its number is the factor that normalises the updated values."""

    def fits(plain: Any) -> Any:
        return plain < T.float32(3e38)

    def factor(row: Row, plain: Any, tiny: Any) -> Any:
        usual = T.float32(1 / _SMALL) / T.sqrt(plain / row.width + row.eps)
        return T.Select(fits(plain), usual, T.float32(_TINY) / T.sqrt(tiny / row.width))

    def square(scale: float) -> Callable[[Any], Any]:
        return lambda value: (value * T.float32(scale)) * (value * T.float32(scale))

    terms = square(1 / _SMALL), square(_TINY)
    return Pass("sum", terms, factor, update, suffices=fits, rebase=rebase)


def _shifted(row: Row, value: Any) -> Any:
    """Subtract the row's first value, so that a large mean costs no accuracy."""
    return value * T.float32(_SMALL) - row.first * T.float32(_SMALL)


def _itself(value: Any) -> Any:
    return value


# Each result is the last updated value times the last number, before any weight and bias.
RECIPES = {
    "rms_norm": (_squares(lambda row, value: value * T.float32(_SMALL)),),
    "layer_norm": (
        Pass("sum", (_itself,), lambda row, total: total / row.width, _shifted),
        _squares(
            lambda row, value: value - row.numbers[0],
            lambda row, term, total, count, moved: total + count * term(moved),
        ),
    ),
    "softmax": (
        Pass("max", (_itself,), lambda row, largest: largest),
        Pass(
            "sum",
            (_itself,),
            lambda row, total: T.float32(1) / total,
            lambda row, value: row.exp(value - row.numbers[0]),
            keeps=True,
            rebase=lambda row, term, total, count, moved: total * row.exp(moved),
        ),
    ),
}


def identity(reducer: str) -> Any:
    return T.float32(0) if reducer == "sum" else T.min_value("float32")


def combine(reducer: str, a: Any, b: Any) -> Any:
    return a + b if reducer == "sum" else T.max(a, b)


def finished(row: Row, value: Any, weight: Any, offset: Any, bias: Any) -> Any:
    """Normalise a value and apply the `weight` and the `bias`, either of which may be None."""
    value = value * row.numbers[-1]
    if weight is not None:
        value = value * (weight if offset is None else weight + offset)
    return value if bias is None else value + bias
