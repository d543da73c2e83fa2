"""Keep Python's `if`, `and` and `or` from taking a TensorIR `a == b` for false."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

CHOOSE = "Python's if, and, or, not, min and max cannot see TensorIR's values; use Select, & | ~"


def _refusing(stock: Any) -> Any:
    def truth(self: Any) -> bool:
        """TVM's own code means to ask whether the two are one object."""
        is_tvms = sys._getframe(1).f_globals.get("__name__", "").startswith(("tvm.", "tvm_ffi."))
        if not is_tvms and not self.a.same_as(self.b):
            raise ValueError(CHOOSE)
        return bool(stock(self))

    return truth


@contextmanager
def strict_equalities() -> Iterator[None]:
    """While a user's declaration runs, they are refused as TVM refuses other comparisons."""
    from tvm.ir._overload_prim_expr import EqualOp, NotEqualOp

    with (
        mock.patch.object(EqualOp, "__bool__", _refusing(EqualOp.__bool__)),
        mock.patch.object(NotEqualOp, "__bool__", _refusing(NotEqualOp.__bool__)),
    ):
        yield
