"""What every operator states about itself."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.core.parsing import ShapeLike, parse_shape
from tuner.ops.core.workload import Options, OptionValue, Workload
from tuner.ops.weights.sparse.patterns import DENSE, parse_sparsity

if TYPE_CHECKING:
    from torch import Generator, Tensor
    from tvm.tirx import PrimFunc


Tensors = Sequence["Tensor"]


@dataclass(frozen=True)
class Operand:
    """A tensor in a kernel's signature, with leading dimensions already flattened."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # Weights come cold from memory: timing rotates them, and dispatch avoids copying them.
    weight: bool = False
    column_major: bool = False  # a matrix that is made, and best given, with its columns contiguous
    within: str | None = None  # an earlier input; in test data, this is a view of its first columns

    @classmethod
    def scalar(cls, name: str) -> Operand:
        """A Python number. It is no part of a workload, so one kernel takes any."""
        return cls(name, (), "fp32")

    def strides(self, shape: Sequence[int] | None = None) -> tuple[int, ...]:
        """The strides of a fresh tensor, or of one with this unflattened `shape`."""
        shape = self.shape if shape is None else shape
        inner = shape[:-1] if self.column_major else shape
        steps = tuple(math.prod(inner[axis + 1 :]) for axis in range(len(inner)))
        return (*steps, math.prod(inner)) if self.column_major else steps

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Option:
    """A setting that changes what an operator computes, and so is part of a workload's key."""

    default: OptionValue
    parse: Callable[[str, object], OptionValue]
    help: str
    kind: type | None = None  # of its values, if its default is of another
    in_packing: bool = False  # whether a packed weight or a tensor says it, so that no call does


def defaults_of(options: Mapping[str, Option]) -> dict[str, Any]:
    return {name: option.default for name, option in options.items()}


def with_defaults(options: Mapping[str, Option], workload: Workload) -> dict[str, Any]:
    return defaults_of(options) | workload.options


@dataclass(frozen=True)
class Tolerance:
    """An element passes if `|got - expected| <= absolute + relative * |expected|`."""

    relative: float
    absolute: float


@dataclass(frozen=True)
class Call:
    """What a public function's arguments amount to. Sizes may be zero here."""

    workload: Workload
    result_shapes: tuple[tuple[int, ...], ...]  # with the caller's leading dimensions


@dataclass(frozen=True)
class Defaults:
    """What `tuner search` tunes on a target when it is given no shape or dtype."""

    dtype: str
    shapes: Sequence[tuple[int, ...]]


class Operator(ABC):
    """A computation, apart from any way to run it. Importing one loads neither torch nor TVM."""

    name: str
    aliases: ClassVar[tuple[str, ...]] = ()
    summary: str
    size_names: tuple[str, ...]
    request_sizes: tuple[str, ...]  # those that change from call to call
    # For some of them: how many times larger or smaller than its own a record serves.
    reaches: ClassVar[Mapping[str, float]] = {}
    dtypes: tuple[str, ...]
    sparse_dtypes: ClassVar[tuple[str, ...]] = ()  # those in which it takes a sparse weight
    options: ClassVar[Mapping[str, Option]] = {}
    defaults: Mapping[str, Defaults]  # by target
    arguments: tuple[str, ...]  # the public function's tensors and numbers, in its order
    # Those of them that are numbers, each with its value in tests. After a tensor, it is a default.
    scalars: Mapping[str, float] = {}
    positive: ClassVar[tuple[str, ...]] = ()  # those numbers that must be above zero
    optional: ClassVar[tuple[str, ...]] = ()  # those tensors that may be None
    strided: tuple[str, ...] = ()  # those whose rows may lie apart, in its declaration
    results_vary: ClassVar[bool] = False  # whether the number of results depends on the options
    packable: ClassVar[tuple[str, ...]] = ()  # those of them that may be a `PackedWeight`
    written: ClassVar[tuple[str, ...]] = ()  # those that are outputs, and so are changed in place
    has_function: ClassVar[bool] = True  # whether `tuner.NAME` calls it
    cost: ClassVar[int] = 2  # arithmetic operations for each point of the iteration space

    @abstractmethod
    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        """The tensors that a kernel reads, in its argument order."""

    @abstractmethod
    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        """The tensors that a kernel fills; they follow the inputs."""

    @property
    def declaration_module(self) -> str:
        """It lies beside the operator's own module, and is where TVM is first imported."""
        return f"{type(self).__module__.rpartition('.')[0]}.declaration"

    def declare(self, workload: Workload) -> PrimFunc:
        """The unscheduled TensorIR, with every size a run-time value."""
        return import_module(self.declaration_module).declare(self, workload)

    def declaration_text(self, workload: Workload) -> str:
        """The declaration, for a user to read."""
        return str(self.declare(workload).script())

    @abstractmethod
    def reference(self, workload: Workload, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs in float64."""

    @abstractmethod
    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        """Write random test data, of the scale that `tolerance` assumes, into `inputs`."""

    @abstractmethod
    def tolerance(self, workload: Workload) -> Tolerance:
        """How far a correct kernel may be from the reference, on the data of `fill`."""

    @abstractmethod
    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        """Check the public function's tensors against each other, and name their workload."""

    @cached_property
    def lead(self) -> int:
        """The index of the first tensor among `arguments`."""
        return next(at for at, name in enumerate(self.arguments) if name not in self.scalars)

    @cached_property
    def example(self) -> Workload:
        """The first of the CPU's default workloads."""
        return self.workload(self.defaults["cpu"].shapes[0], self.defaults["cpu"].dtype)

    @cached_property
    def keywords(self) -> dict[str, type]:
        """The types of the settings that a call gives, since its tensors do not imply them."""
        implied = {*self.arguments, *(n for n, option in self.options.items() if option.in_packing)}
        given = self.call_options(self.example)
        kinds = {name: option.kind for name, option in self.options.items()}
        return {n: kinds.get(n) or type(value) for n, value in given.items() if n not in implied}

    def operands(self, workload: Workload) -> tuple[Operand, ...]:
        return *self.inputs(workload), *self.outputs(workload)

    def returned(self, workload: Workload) -> tuple[Operand, ...]:
        """The outputs that a call allocates."""
        return tuple(t for t in self.outputs(workload) if t.name not in self.written)

    def check_values(self, workload: Workload, arguments: Sequence[Any]) -> None:  # noqa: B027
        """Raise if a CPU's tensors would make a kernel write to the wrong place. A GPU's traps."""

    def flops(self, workload: Workload) -> int:
        """Count the arithmetic operations that the result needs."""
        return self.cost * math.prod(workload.shape.values())

    def numbers(self, workload: Workload) -> Mapping[str, float]:
        """Return `scalars`, with the values that depend on the sizes filled in."""
        return self.scalars

    def option_defaults(self, dtype: str) -> dict[str, OptionValue]:
        return defaults_of(self.options)

    def shorthand(self, dtype: object) -> Options:
        """The options that a word given as a dtype stands for, if it is no type of its own."""
        return {}

    def implied_dtype(self, target: str) -> str:
        """The type that goes with such a word."""
        return self.defaults[target].dtype

    def dtype_names(self) -> Sequence[str]:
        """List `dtypes`, and the words that `shorthand` takes."""
        return self.dtypes

    def on_target(self, workload: Workload, target: str) -> Workload:
        """Drop the options that make no difference on this target."""
        return workload

    def reconcile(self, dtype: str, sparsity: str, given: Options) -> Options:
        """Apply the rules between options, or raise `ValueError`."""
        return given

    def flaw(self, workload: Workload) -> str | None:
        """Why the operator does not take these sizes, or None."""
        return None

    def compatible_workloads(self, workload: Workload) -> list[Workload]:
        """Workloads with other options, whose generated kernels also compute this one."""
        return []

    def excusing_ties(
        self, workload: Workload, inputs: Tensors, outputs: Tensors, expected: Tensors
    ) -> Tensors:
        """The reference, with a kernel's own choices wherever rounding may decide either way."""
        return expected

    def named(self, workload: Workload, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {t.name: tensor for t, tensor in zip(self.inputs(workload), inputs, strict=True)}

    def signed(
        self, function: PrimFunc, workload: Workload, extras: Sequence[str] = ()
    ) -> PrimFunc:
        """Cut a function's parameters down to this workload's operands and the `extras`."""
        from tvm.tirx import PrimFunc

        by_name = {parameter.name: parameter for parameter in function.params}
        used = map(by_name.__getitem__, [*(t.name for t in self.operands(workload)), *extras])
        return PrimFunc(list(used), function.body, function.ret_type, function.attrs)

    def traffic(self, workload: Workload) -> int:
        """Count the bytes moved if each operand crosses the memory bus once."""
        return _traffic(self, workload)

    def test_shapes(self, workload: Workload) -> list[Workload]:
        """List the other workloads that a winner is verified at: ragged, smallest, compatible."""
        shape = workload.shape
        others = [
            {name: max(size - 3, 1) for name, size in shape.items()},
            # Ragged against every tile, yet keeping the alignment that a template may need.
            {
                name: size - 16 if size > 32 and name not in self.request_sizes else size + 5
                for name, size in shape.items()
                if size > 32 or name in self.request_sizes
            },
            {name: (size + 1) // 2 for name, size in shape.items()},
            dict.fromkeys(self.request_sizes, 1),
        ]
        if len(shape) == 1:  # its one size must also be ragged and aligned
            others.insert(0, {name: max(size - 16, 1) for name, size in shape.items()})
        shapes = [workload.resized(sizes) for sizes in others]
        shapes += self.compatible_workloads(shapes[-1])[-1:]
        return [w for w in dict.fromkeys(shapes) if w != workload and not self.flaw(w)]

    def workload(
        self,
        shape: ShapeLike,
        dtype: object,
        options: Mapping[str, object] | None = None,
        sparsity: object = DENSE,
        target: str = "cpu",
    ) -> Workload:
        """Validate a user's description, in any accepted spelling, into the canonical form."""
        sizes, given = parse_shape(shape, self.size_names), self.parse_options(options or {})
        implied = self.shorthand(dtype)
        name = self.implied_dtype(target) if implied else find_dtype(dtype)
        if name not in self.dtypes:
            known = ", ".join(self.dtype_names())
            hint = "; for the weights' type alone, set the option w_dtype"
            hint *= "w_dtype" in self.options
            raise ValueError(f"{self.name} takes dtype {known}, not {dtype!r}{hint}")
        for option, value in implied.items():
            if given.setdefault(option, value) != value:
                raise ValueError(f"dtype is {dtype!r}, but option {option} is {given[option]}")
        return self.on_target(self.checked(sizes, name, given, parse_sparsity(sparsity)), target)

    def checked(
        self,
        sizes: Mapping[str, int],
        dtype: str,
        options: Mapping[str, object],
        sparsity: str = DENSE,
    ) -> Workload:
        """The workload with canonical options: parsed, sorted and without defaults."""
        if sparsity != DENSE and dtype not in self.sparse_dtypes:
            taken = f"only in {', '.join(self.sparse_dtypes)}, not in {dtype}"
            taken = taken if self.sparse_dtypes else "dense only"
            raise ValueError(f"{self.name} takes sparsity {taken}")
        defaults = self.option_defaults(dtype)
        values = sorted(self.reconcile(dtype, sparsity, self.parse_options(options)).items())
        settings = tuple((name, value) for name, value in values if value != defaults[name])
        workload = Workload(self.name, tuple(sizes.items()), dtype, sparsity, settings)
        if flaw := self.flaw(workload):
            raise ValueError(flaw)
        return workload

    def with_options(self, workload: Workload, options: Mapping[str, object]) -> Workload:
        merged = {**workload.options, **options}
        return self.checked(workload.shape, workload.dtype, merged, workload.sparsity)

    def all_options(self, workload: Workload) -> dict[str, OptionValue]:
        """A workload's options, defaults included."""
        return self.option_defaults(workload.dtype) | workload.options

    def call_options(self, workload: Workload) -> dict[str, object]:
        """What `describe` must be told, beside the tensors, to name this workload."""
        return {**self.all_options(workload)}

    def parse_options(self, options: Mapping[str, object]) -> dict[str, OptionValue]:
        """Options as values of their own types, defaults included."""
        for name in options.keys() - self.options.keys():
            known = ", ".join(self.options) or "none"
            raise ValueError(f"{self.name} has no option {name!r}; its options: {known}")
        return {name: self.options[name].parse(name, value) for name, value in options.items()}


@lru_cache(64)
def _traffic(op: Operator, workload: Workload) -> int:
    """Cached, since every config's estimate asks for it."""
    return sum(t.nbytes for t in op.operands(workload) if t.shape)
