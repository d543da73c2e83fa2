"""The steps of a GEMM's epilogue. The declaration, the reference and every kernel follow them."""

from functools import cache
from typing import Any

from tuner.ops.core.epilogue import Epilogue, Per, Step
from tuner.ops.gemm.options import GemmSpec, spec_for


def multiply(activate: object, value: Any, factor: Any) -> Any:
    return value * factor


def add(activate: object, value: Any, addend: Any) -> Any:
    return value + addend


def _activation(name: str) -> Step:
    if name == "swiglu":
        return Step(name, lambda activate, gate, up: (activate(gate, "silu") * up,), takes=2)
    return Step(name, lambda activate, value: activate(value, name))


def _steps(spec: GemmSpec) -> list[Step]:
    """Every step that there can be, in order. The option of its name says whether one is used."""
    return [
        Step("x_scale", multiply, Per.ROW, may_be_scalar=True),
        Step("w_scale", multiply, Per.COLUMN, may_be_scalar=True),
        Step("bias", add, Per.COLUMN, spec.bias_dtype),
        _activation(spec.activation),
        Step("residual", add, Per.ELEMENT, spec.out_dtype),
    ]


@cache
def epilogue_of(spec: GemmSpec) -> Epilogue:
    """Block scales are no part of it: they are applied along K."""
    unused = (False, "none", "block")
    used = (step for step in _steps(spec) if getattr(spec, step.name, step.name) not in unused)
    return spec.declared or Epilogue(tuple(used), spec.out_dtype)


# Kernels and the torch op take their operands in this order, so it only ever grows at its end.
_FIRST = ("bias", "x_scale", "w_scale")
OPERANDS = tuple(dict.fromkeys([*_FIRST, *(s.name for s in _steps(spec_for("bf16")) if s.per)]))


def operand_names(spec: GemmSpec) -> tuple[str, ...]:
    """The names of the operands that may follow x and w, in the order that kernels take them."""
    return tuple(step.name for step in spec.declared.operands()) if spec.declared else OPERANDS


def is_conventional(epilogue: Epilogue) -> bool:
    """Whether it is no more than scales, a bias and an activation of each element."""
    return epilogue.span == 1 and all(step.name in _FIRST for step in epilogue.operands())
