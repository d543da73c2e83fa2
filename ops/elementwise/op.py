"""Operators whose every result depends on one element of each operand."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from tuner.ops.core.arguments import check_alike
from tuner.ops.core.dtypes import DTYPES, FLOATS
from tuner.ops.core.operator import Call, Defaults, Operand, Option, Tolerance
from tuner.ops.core.parsing import choice_parser
from tuner.ops.core.workload import Workload
from tuner.ops.declared.base import BuiltIn

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Elementwise(BuiltIn):
    """A tensor of any shape counts as its `n` elements."""

    size_names: tuple[str, ...] = ("n",)
    request_sizes: tuple[str, ...] = ("n",)
    dtypes = FLOATS
    defaults = {
        "cuda": Defaults("bf16", [(4**power,) for power in range(6, 14)]),
        "cpu": Defaults("fp32", [(4**power,) for power in range(6, 13)]),
    }

    @abstractmethod
    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        """One result in TIR, from the fp32 values of the arguments."""

    @abstractmethod
    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        """The result, in the arguments' own type."""

    @property
    def tensors(self) -> list[str]:
        return [name for name in self.arguments if name not in self.scalars]

    def inputs(self, workload: Workload) -> tuple[Operand, ...]:
        shape = tuple(workload.shape.values())
        return tuple(
            Operand.scalar(name) if name in self.scalars else Operand(name, shape, workload.dtype)
            for name in self.arguments
        )

    def outputs(self, workload: Workload) -> tuple[Operand, ...]:
        return (Operand("out", tuple(workload.shape.values()), workload.dtype),)

    def reference(self, workload: Workload, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        wide = (t if isinstance(t, float) else t.double() for t in inputs)
        return (self.in_torch(workload, *wide),)

    def fill(self, workload: Workload, inputs: Sequence[Tensor], generator: Generator) -> None:
        for name in self.tensors:
            self.named(workload, inputs)[name].normal_(std=2, generator=generator)

    def tolerance(self, workload: Workload) -> Tolerance:
        # A product or a sum may be 20 times the size of the function that errs by 1e-6.
        slack = 1e-6 if len(self.tensors) == 1 else 4e-6
        return Tolerance(DTYPES[workload.dtype].epsilon + 1e-6, slack)

    def describe(self, arguments: Sequence[Any], options: Mapping[str, object]) -> Call:
        named = dict(zip(self.arguments, arguments, strict=True))
        dtype, shape = check_alike({name: named[name] for name in self.tensors})
        return Call(self.checked(self.sizes_of(shape), dtype, options), (shape,))

    def sizes_of(self, shape: tuple[int, ...]) -> dict[str, int]:
        return {"n": math.prod(shape)}


class Silu(Elementwise):
    name, aliases, summary = "silu", ("swish",), "x * sigmoid(x)"
    arguments, cost = ("x",), 16

    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        return activate(*values, "silu")

    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        from tuner.ops.core.torch_internals import functional

        result: Tensor = functional.silu(*arguments, out=out)
        return result


class Gelu(Elementwise):
    name, summary = "gelu", "x times the normal distribution function of x, or its form in tanh"
    arguments, cost = ("x",), 24
    options: ClassVar = {"approximate": Option("none", choice_parser(("none", "tanh")), "as torch")}

    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        return activate(*values, "gelu_tanh" if workload.options else "gelu")

    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        from tuner.ops.core.torch_internals import functional

        result: Tensor = functional.gelu(*arguments, **workload.options, out=out)
        return result


class Swiglu(Elementwise):
    """Its operands are matrices, so that they can be the two halves of a wider one."""

    name, aliases, summary = "swiglu", ("silu_and_mul",), "silu(gate[m, k]) * up[m, k]"
    arguments, strided, cost = ("gate", "up"), ("gate", "up"), 17
    size_names, request_sizes = ("m", "k"), ("m",)
    defaults = {
        "cuda": Defaults("bf16", [(m, k) for m in (1, 64, 512, 4096) for k in (8192, 18944)]),
        "cpu": Defaults("fp32", [(4**power, 4096) for power in range(0, 7, 2)]),
    }

    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        return activate(values[0], "silu") * values[1]

    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        import torch

        gate, up = arguments
        return torch.mul(torch.nn.functional.silu(gate), up, out=out)

    def sizes_of(self, shape: tuple[int, ...]) -> dict[str, int]:
        return {"m": math.prod(shape[:-1]), "k": shape[-1] if shape else 1}


class Add(Elementwise):
    name, summary = "add", "x + y"
    arguments, cost = ("x", "y"), 1

    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        return values[0] + values[1]

    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        import torch

        return torch.add(arguments[0], arguments[1], out=out)


class Axpy(Elementwise):
    name, summary = "axpy", "a * x + y, for a number a"
    arguments, cost = ("a", "x", "y"), 2
    scalars = {"a": 0.75}

    def formula(self, workload: Workload, activate: Callable[..., Any], *values: Any) -> Any:
        return values[0] * values[1] + values[2]

    def in_torch(self, workload: Workload, *arguments: Any, out: Tensor | None = None) -> Tensor:
        import torch

        a, x, y = arguments
        return torch.add(y, x, alpha=a, out=out)
