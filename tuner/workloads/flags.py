"""Workloads that flags spell out."""

import itertools
from collections.abc import Iterator, Sequence

from tuner.ops import Operator, get_operator
from tuner.ops.core.parsing import ShapeLike, parse_shape
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.workloads.entries import STANDARD_M, Entry, Request

_SQUARES = {"cuda": STANDARD_M["cuda"], "cpu": tuple(2**power for power in range(6, 12))}


def entries(request: Request, shapes: Sequence[str], square: bool) -> Iterator[Entry]:
    """Yield an entry for every combination of the flags' values."""
    for op in request.ops or [get_operator("gemm")]:
        defaults = op.defaults[request.target]
        for dtype, sparsity in itertools.product(
            request.dtypes or [defaults.dtype], request.sparsities or [DENSE]
        ):
            for shape in _shapes(request, op, shapes, square):
                yield Entry(op, shape, dtype, request.options, sparsity)


def _shapes(
    request: Request, op: Operator, shapes: Sequence[str], square: bool
) -> Iterator[ShapeLike]:
    first, *others = op.size_names
    if square:
        if op.size_names not in (("m", "n", "k"), ("m", "k"), ("n", "k")):
            raise ValueError(f"--square is for matrices, and {op.name} has none")
        sides = request.rows or _SQUARES[request.target]
        yield from ([size] * len(op.size_names) for size in sides)
    defaults = () if square or shapes else op.defaults[request.target].shapes
    if not (square or shapes or defaults or (request.rows and not others)):
        sizes = "x".join(map(str.upper, op.size_names))
        raise ValueError(f"{op.name} has no default shapes; give --shape {sizes}")
    if not request.rows:
        yield from shapes or defaults
        return
    if (shapes or defaults) and first not in op.request_sizes:
        raise ValueError(f"--m is for a size that changes from call to call; {op.name} has none")
    try:
        rests = [tuple(parse_shape(shape, others).values()) for shape in shapes]
    except ValueError as error:
        raise ValueError(f"beside --m, which gives {first}, {error}") from None
    for rest in dict.fromkeys([*rests, *(shape[1:] for shape in defaults)]):
        yield from ((rows, *rest) for rows in request.rows)
