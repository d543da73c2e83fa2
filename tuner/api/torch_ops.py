"""The operators as `torch.ops.tuner.*`: what torch.compile and torch.export see of a call.

`torch.library.custom_op` would need a backward for each. These ops need none, since a call that
needs derivatives or is batched turns into torch's own operators.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tuner.ops import OPERATORS, Operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Call
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.ggml.weight import QuantWeight
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight
from tuner.ops.weights.saved import SavedWeight
from tuner.ops.weights.sparse.weight import SparseWeight

_WEIGHTS: dict[str, type[SavedWeight]] = {
    weight.kind: weight
    for weight in (ExpertsWeight, LowBitWeight, PrepackedWeight, QuantWeight, SparseWeight)
}
_DEFINED: dict[str, tuple[Operator, torch.library.Library]] = {}  # an op lasts as its library does


def schema_of(op: Operator) -> str:
    """Exported programs hold it, so an operator only gains arguments at the end, with defaults."""
    positional: list[str] = []
    for name in op.arguments:
        if name in op.written:
            positional.append(f"Tensor({chr(ord('a') + op.written.index(name))}!) {name}")
        elif name not in op.scalars:
            positional.append(f"Tensor? {name}=None" if name in op.optional else f"Tensor {name}")
        else:
            follows_default = any("=" in earlier for earlier in positional)
            positional.append(f"float {name}" + f"={op.scalars[name]}" * follows_default)
    keywords = [
        f"{kind.__name__} {name}" if name not in op.options
        else f"bool {name}=False" if kind is bool
        else f"{kind.__name__}? {name}=None"
        for name, kind in op.keywords.items()
    ] + ["str? packing=None"] * bool(op.packable)  # fmt: skip
    results = (
        "Tensor[]" if op.results_vary else ", ".join("Tensor" for _ in op.returned(op.example))
    )
    return f"({', '.join(positional + ['*'] * bool(keywords) + keywords)}) -> ({results})"


@cache
def _loaded(module: str) -> ModuleType:
    """Imported at the first call: `import tuner` must be quick, and need nothing private."""
    return import_module(f"tuner.{module}")


def packed_weight(data: Tensor, packing: str) -> SavedWeight:
    """`packing` says what a packed weight's bytes mean."""
    if (kind := _WEIGHTS.get(packing.partition(" ")[0])) is None:
        raise ValueError(f"packing is {packing!r}; it must be a packed weight's `packing`")
    return kind.around(data, packing)


def with_packed(op: Operator, arguments: list[Any], packing: str | None) -> list[Any]:
    """Put any packed weights in the place of their bytes. `;` stands between their packings."""
    for name, own in zip(op.packable, (packing or "").split(";"), strict=False):
        if own:
            at = op.arguments.index(name)
            arguments[at] = packed_weight(arguments[at], own)
    return arguments


class _CustomOp:
    """One operator's kernels, for torch's dispatcher. That leaves out what is at its default."""

    def __init__(self, op: Operator, library: torch.library.Library) -> None:
        self._op, self._defaults = op, [op.scalars.get(name) for name in op.arguments]
        library.define(op.name + schema_of(op), tags=[torch.Tag.pt2_compliant_tag])
        self._overload = getattr(torch.ops.tuner, op.name).default
        library.impl(op.name, self._run, "CompositeExplicitAutograd")
        library.impl(op.name, self._track, "Autograd", with_keyset=True)
        library.impl(op.name, self._on_torch, "FuncTorchBatchedDecomposition")
        torch.library.register_fake(self._overload, self._fake, lib=library)

    def _run(self, *given: Any, **keywords: Any) -> Any:
        call = _loaded("runtime.dispatch").FOR_CUSTOM_OPS.call
        arguments = self._arguments(given, keywords)
        return self._returned(call(self._op, (*arguments,), None, tuple(keywords.items())))

    def _track(self, keys: Any, *given: Any, **keywords: Any) -> Any:
        internals = _loaded("ops.core.torch_internals")
        if internals.may_differentiate(*given):
            return self._on_torch(*given, **keywords)
        return internals.below_autograd(self._overload, keys, given, keywords)

    def _on_torch(self, *given: Any, **keywords: Any) -> Any:
        """The call as torch's own operators, which have derivatives and can be batched."""
        from tuner.runtime.plans import laid_out, plain_plan

        arguments = self._arguments(given, keywords)
        call = self._described(arguments, keywords)
        plan = laid_out(self._op, call, plain_plan(self._op, call, arguments))
        return self._returned(plan(arguments, None))

    def _fake(self, *given: Any, **keywords: Any) -> Any:
        arguments = self._arguments(given, keywords)
        call, device = self._described(arguments, keywords), arguments[self._op.lead].device
        results = tuple(
            torch.empty_strided(shape, t.strides(shape), dtype=DTYPES[t.dtype].torch, device=device)
            for t, shape in zip(self._op.returned(call.workload), call.result_shapes, strict=True)
        )
        return self._returned(results[0] if len(results) == 1 else results)

    def _arguments(self, given: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """All of the operator's arguments."""
        arguments = [*given, *self._defaults[len(given) :]]
        return with_packed(self._op, arguments, keywords.pop("packing", None))

    def _described(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
        from tuner.runtime.arguments import check_tensors

        check_tensors(self._op, arguments, None, meta=True)
        return self._op.describe(arguments, keywords)

    def _returned(self, results: Any) -> Any:
        if not self._op.results_vary:
            return None if isinstance(results, tuple) and not results else results
        return [results] if isinstance(results, Tensor) else list(results)


def define(op: Operator | None, name: str) -> None:
    """Make an operator the torch op of this name, in place of any other. None only removes that."""
    if name in _DEFINED and _DEFINED[name][0] is not op:
        _loaded("ops.core.torch_internals").destroy(_DEFINED.pop(name)[1])
    if op and name not in _DEFINED:
        _DEFINED[name] = op, torch.library.Library("tuner", "FRAGMENT")
        _CustomOp(*_DEFINED[name])


for _op in OPERATORS.values():
    define(_op if _op.dtypes else None, _op.name)
