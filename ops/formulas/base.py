"""What the operators with a formula have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tuner.ops.core.dtypes import DTYPES, FLOATS, find_dtype
from tuner.ops.core.operator import Call, Option
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import Derived
from tuner.ops.declared.graph import Graph, Parameter, Stage
from tuner.ops.declared.nodes import ONE, Node
from tuner.ops.declared.sizes import solved
from tuner.ops.formulas.language import operands_of, parse_formula, read
from tuner.ops.weights.sparse.patterns import DENSE

if TYPE_CHECKING:
    from torch import Tensor


def size(name: str) -> Node:
    return Node("size", (), name, "int")


def load(name: str, *indices: Node) -> Node:
    return Node("load", indices, name, "float")


def numbered(letter: str, count: int) -> tuple[str, ...]:
    return tuple(f"{letter}{at}" for at in range(count))


def _parse_types(name: str, value: object) -> str:
    pairs = sorted(word.partition(":") for word in str(value).lower().split("+") if word != "none")
    if not all(own.isidentifier() and find_dtype(dtype) in FLOATS for own, _, dtype in pairs):
        raise ValueError(f"{name} must be like c0:fp32+y0:bf16, not {value!r}")
    return "+".join(f"{own}:{find_dtype(dtype)}" for own, _, dtype in pairs) or "none"


def _types(workload: Workload) -> dict[str, str]:
    words = filter(None, str(workload.options.get("types", "")).split("+"))
    return {own: dtype for own, _, dtype in (word.partition(":") for word in words)}


def formula_options(example: str) -> dict[str, Option]:
    return {
        "formula": Option(parse_formula("", example), parse_formula, "what it computes"),
        "types": Option("none", _parse_types, "the tensors whose type is not the first one's"),
    }


class FormulaOperator(Derived):
    """Only compiled graphs call it, so its tensors must come in exactly their declared shapes."""

    dtypes: tuple[str, ...] = FLOATS
    has_function = False

    @abstractmethod
    def build(self, workload: Workload) -> Graph:
        """Its declaration, which reads none of the workload's sizes but the `fixed_sizes`."""

    @abstractmethod
    def sizes_of(self, given: Mapping[str, Any]) -> Sequence[Any]:
        """The sizes, from the call's tensors."""

    @abstractmethod
    def in_torch(self, workload: Workload, *arguments: Any) -> tuple[Tensor, ...]:
        """The results that a call returns, from eager torch."""

    def sparsity_of(self, given: Mapping[str, Any]) -> str:
        """The weights' pattern, from the call's tensors."""
        return DENSE

    def float_type(self, workload: Workload) -> str:
        """The type of the results, and of the operands that `types` does not name."""
        return workload.dtype

    def graph(self, workload: Workload) -> Graph:
        return _graph(self, self.form_of(workload))

    def form_of(self, workload: Workload) -> Workload:
        """All of a workload that shapes its declaration."""
        return workload.resized(dict.fromkeys({*self.size_names} - {*self.fixed_sizes}, 0))

    def flaw(self, workload: Workload) -> str | None:
        try:
            graph = self.graph(workload)
        except ValueError as error:
            return f"{self.name}: {error}"
        tensors = {own.name: own.dtype for own in (*graph.inputs, *graph.results)}
        for name, dtype in _types(workload).items():
            if tensors.get(name) != dtype:
                return f"{self.name}: types has {name}, which is no tensor whose type may differ"
        return None

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        given = {n: t for n, t in zip(self.arguments, arguments, strict=True) if t is not None}
        if (dtype := find_dtype(arguments[0].dtype)) is None or dtype not in self.dtypes:
            taken = ", ".join(self.dtypes)
            raise TypeError(
                f"{self.arguments[0]} has dtype {arguments[0].dtype}; it must be {taken}"
            )
        try:
            sizes = dict(zip(self.size_names, self.sizes_of(given), strict=True))
        except (KeyError, IndexError, ValueError):
            shapes = ", ".join(f"{name} {[*tensor.shape]}" for name, tensor in given.items())
            raise ValueError(f"{self.name} cannot take {shapes}") from None
        sizes |= {name: int(sizes[name]) for name in self.fixed_sizes}
        settings = {name: value for name, value in options.items() if value is not None}
        settings |= {name: name in given for name in self.options.keys() & self.arguments}
        workload = self.checked(sizes, dtype, settings, self.sparsity_of(given))
        wanted = {t.name: t for t in self.operands(workload) if t.name in self.arguments}
        if wanted.keys() != given.keys():
            raise TypeError(f"{workload} takes {', '.join(wanted)}, not {', '.join(given)}")
        for name, own in wanted.items():
            found = given[name].dtype, tuple(given[name].shape)
            if found != (must := (DTYPES[own.dtype].torch, own.shape)):
                raise ValueError(f"{name} has the dtype and shape {found}; it must have {must}")
        return Call(workload, tuple(t.shape for t in self.returned(workload)))

    def results_of(self, workload: Workload) -> tuple[Node, ...]:
        return read(str(self.all_options(workload)["formula"]))

    def used(self, workload: Workload, names: Iterable[str]) -> list[str]:
        """Those of these operands that the formula reads."""
        return [name for name in names if name in operands_of(*self.results_of(workload))]

    def parameter(self, workload: Workload, name: str, *shape: Node) -> Parameter:
        types = _types(workload) | {self.arguments[0]: workload.dtype}
        apart = (size(f"{name}.stride{at}") for at in range(len(shape) - 1))
        strides = (*apart, ONE) if name in self.strided else ()
        return Parameter(name, types.get(name, self.float_type(workload)), shape, strides=strides)

    def assembled(
        self, inputs: Sequence[Parameter], results: Sequence[Parameter], stages: Sequence[Stage]
    ) -> Graph:
        names = [name for name in self.size_names if name not in self.fixed_sizes]
        sizes = solved(names, [*inputs, *results], ())
        return Graph(tuple(inputs), tuple(results), tuple(stages), sizes, ())

    def rounded(self, workload: Workload, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The results in their types and shapes, each in memory of its own."""
        return tuple(
            value.new_empty(own.shape, dtype=DTYPES[own.dtype].torch).copy_(value)
            for own, value in zip(self.returned(workload), values, strict=True)
        )


@lru_cache(1024)
def _graph(op: FormulaOperator, form: Workload) -> Graph:
    return op.build(form)
