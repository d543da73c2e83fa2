"""A w that is several tensors one below the other, as those of q, k and v are."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer


class Stack:
    def __init__(self, rows: Sequence[Expr]) -> None:
        self.rows, self._starts = rows, [0, *accumulate(rows[:-1])]

    def pick(self, row: Expr, value: Callable[[int, Expr], Expr]) -> Expr:
        """The value for the tensor that has a row, given its number and the row within it."""
        found = value(0, row)
        for at, start in [*enumerate(self._starts)][1:]:
            found = T.Select(row < start, found, value(at, row - start))
        return found

    def address(self, row: Expr, address: Callable[[int, Expr], Expr]) -> Expr:
        """Likewise for an address."""
        number = self.pick(row, lambda at, own: T.reinterpret("int64", address(at, own)))
        return T.reinterpret("handle", number)


class StackedVector:
    """An epilogue's operand with a tensor for each of w's. It is read as a `Buffer` is."""

    def __init__(self, stack: Stack, parts: Sequence[Buffer]) -> None:
        self._stack, self._parts, self.shape = stack, parts, (sum(stack.rows),)

    def ptr_to(self, place: Sequence[Expr]) -> Expr:
        return self._stack.address(place[0], lambda at, own: self._parts[at].ptr_to([own]))
