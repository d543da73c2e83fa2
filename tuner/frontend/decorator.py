"""`@tuner.operator`: from a function that gives TensorIR to a function of torch's tensors."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from tuner.api.torch_ops import define
from tuner.frontend.advice import advice_on
from tuner.frontend.equalities import strict_equalities
from tuner.frontend.registry import register
from tuner.ops import OPERATORS
from tuner.ops.core.dtypes import DTYPES, FLOATS, parse_dtype
from tuner.ops.declared import saving
from tuner.ops.declared.graph import Graph
from tuner.ops.declared.op import Declaration, DeclaredOperator
from tuner.runtime.arguments import as_number
from tuner.runtime.dispatch import DISPATCHER, FOR_CUSTOM_OPS
from tuner.search_db import bundles, database_path

Declare = Callable[..., Any]
_RESERVED = ("op", "shape", "dtype", "sparsity", "options")  # columns of a list of workloads


def operator(
    bare: None = None,
    /,
    *,
    shape: str | Sequence[str] = (),
    dtypes: str | Sequence[object] = FLOATS,
    reference: Callable[..., Any] | None = None,
    scalars: Mapping[str, float] | None = None,
    name: str | None = None,
) -> Callable[[Declare], Callable[..., Any]]:
    """Make an operator of a function that returns a `PrimFunc`.

    The function is given a symbolic size for each name in `shape`, and then TVM's name for one of
    the `dtypes`. The buffers that it only writes are the results, and its other parameters are the
    arguments. Kernels are verified against the declaration itself, or else against `reference`, a
    torch function, with the values in `scalars` for any numbers.
    """
    sizes = tuple(shape.replace(",", " ").split() if isinstance(shape, str) else shape)
    if bare is not None:
        raise TypeError('operator takes only keywords, as in @tuner.operator(shape=("m", "k"))')
    if not sizes or len({*sizes}) < len(sizes) or not all(map(_is_size_name, sizes)):
        raise ValueError(
            f"shape is {shape!r}; it must be distinct lower-case names, such as ('m', 'k')"
        )
    types = [
        *map(parse_dtype, dtypes.replace(",", " ").split() if isinstance(dtypes, str) else dtypes)
    ]

    def decorate(declare: Declare) -> Callable[..., Any]:
        own, graphs, fault = _checked_name(name or declare.__name__), {}, None
        try:
            graphs = _graphs(declare, sizes, types, scalars or {})
        except ValueError as error:
            fault = str(error)
        summary = (inspect.getdoc(declare) or "declared in TensorIR").splitlines()[0]
        declaration = Declaration(own, summary, sizes, graphs, scalars or {}, reference, fault)
        function = _defined(declaration)
        function.__doc__ = declare.__doc__
        function.__module__, function.__qualname__ = declare.__module__, declare.__qualname__
        return function

    return decorate


def bundled(name: str) -> Callable[..., Any]:
    """The function of a declared operator, from the bundle in TUNER_DB. It needs no TVM."""
    path = database_path()
    stored = bundles.declarations(path)
    if (own := str(name).lower()) not in stored:
        raise ValueError(
            f"{path.parent} is no bundle with the operator {name!r}; it has"
            f" {', '.join(stored) or 'none'}. Bundle with its module in TUNER_PLUGINS"
        )
    try:
        declaration = saving.from_json(stored[own])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path.parent}: its declaration of {own} is damaged") from error
    return _defined(declaration)


def _defined(declaration: Declaration) -> Callable[..., Any]:
    op = register(declaration)
    define(op if declaration.graphs else None, op.name)
    for dispatcher in (DISPATCHER, FOR_CUSTOM_OPS):
        dispatcher.forget()
    function = _function(op)
    function.__name__ = op.name
    return function


def _is_size_name(name: object) -> bool:
    return bool(re.fullmatch(r"[a-z][a-z0-9_]*", str(name))) and name not in _RESERVED


def _checked_name(given: str) -> str:
    name = given.lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", name) or name.startswith("__"):
        raise ValueError(f"an operator cannot be called {given!r}; give it a name=")
    for op in OPERATORS.values():
        if name in (op.name, *op.aliases) and not isinstance(op, DeclaredOperator):
            raise ValueError(f"the name {given!r} is taken by a built-in operator; give it a name=")
    return name


def _graphs(
    declare: Declare, sizes: Sequence[str], dtypes: Sequence[str], scalars: Mapping[str, float]
) -> dict[str, Graph]:
    if not find_spec("tvm"):
        raise ImportError("declaring an operator needs TVM; a server uses tuner.bundled(name)")
    from tvm import tirx

    from tuner.ops.declared.reading import read

    graphs = {}
    for dtype in dtypes:
        variables = {name: tirx.Var(name, "int64") for name in sizes}
        try:
            with strict_equalities():
                function = declare(*variables.values(), DTYPES[dtype].long_name)
        except Exception as error:
            raised = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise ValueError(
                f"given the symbolic sizes {list(sizes)} and {dtype}, {advice_on(error) or raised}"
            ) from error
        if not isinstance(function, tirx.PrimFunc):
            raise ValueError(f"it must return a PrimFunc, not {type(function).__name__}")
        graphs[dtype] = read(function, variables, dtype)
        for own in (own for own in graphs[dtype].results if own.strides):
            raise ValueError(f"{own.name} is a result, so it must not declare strides")
    forms = {
        (tuple((t.name, len(t.shape), t.strides) for t in graph.inputs), len(graph.results))
        for graph in graphs.values()
    }
    if len(forms) != 1:
        raise ValueError("it must have some dtypes, and the same parameters for each")
    numbers = [name for name, rank, _ in forms.pop()[0] if not rank]
    for name in scalars.keys() - numbers:
        raise ValueError(f"scalars has {name!r}; its numbers are: {', '.join(numbers) or 'none'}")
    return graphs


def _function(op: DeclaredOperator) -> Callable[..., Any]:
    names, numbers = op.arguments, [op.arguments.index(name) for name in op.scalars]

    inputs = (own for graph in [*op.graphs.values()][:1] for own in graph.inputs)
    wholes = [at for at, own in enumerate(inputs) if own.dtype == "int64"]
    options = tuple(op.call_options(op.example).items()) if op.graphs else ()

    def call(*given: Any, out: Tensor | None = None, **named: Any) -> Any:
        if not names:
            op.check_usable()
        if OPERATORS.get(op.name) is not op:
            raise ValueError(f"{op.name} has been declared again; to keep both, give each a name=")
        if named or len(given) != len(names):
            given += tuple(named.pop(name) for name in names[len(given) :] if name in named)
            if named or len(given) != len(names):
                fault = f"not {', '.join(named)}" if named else f"and was given {len(given)}"
                raise TypeError(f"{op.name} takes {', '.join(names)}, {fault}")
        if numbers:
            given = tuple(
                _number(names[at], value, at in wholes) if at in numbers else value
                for at, value in enumerate(given)
            )
        return DISPATCHER.call(op, given, out, options)

    return call


def _number(name: str, value: Any, is_whole: bool) -> float:
    """An integer is passed as a float too, which holds it exactly up to 2^53."""
    number = as_number(name, value)
    if is_whole and not (number % 1 == 0 and abs(value) <= 2**53):
        raise ValueError(f"{name} is {value}; it must be a whole number, within 2^53")
    return number
