"""A workload's test data between guard bands, and the check of a kernel's output."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tuner.measure.memory import weight_copies
from tuner.measure.results import WrongResultError
from tuner.ops import Operand, Workload, get_operator
from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.operator import Tolerance
from tuner.ops.weights.packed import Derivation
from tuner.schedules.device import Device

_GUARD_BYTES = 1 << 18
_POISON = 0xFF  # NaN in every floating-point type that has one
_CHUNK = 1 << 24  # elements compared at a time, which bounds the comparison's memory


class Guarded:
    """A tensor between two bands of NaN: a stray write changes them, a stray read spreads them."""

    def __init__(self, operand: Operand, target: str) -> None:
        self.name = operand.name
        size = operand.nbytes + 2 * _GUARD_BYTES
        self._bytes = torch.full((size,), _POISON, dtype=torch.uint8, device=target)
        inner = self._bytes[_GUARD_BYTES:-_GUARD_BYTES]
        self.tensor = inner.view(DTYPES[operand.dtype].torch).as_strided(
            operand.shape, operand.strides()
        )

    def poison(self) -> None:
        self._bytes.fill_(_POISON)

    def checksum(self) -> int:
        whole_words = self._bytes[: len(self._bytes) // 8 * 8]
        return int(whole_words.view(torch.int64).sum())

    def check_bands(self) -> None:
        bands = {"before": self._bytes[:_GUARD_BYTES], "after": self._bytes[-_GUARD_BYTES:]}
        for side, band in bands.items():
            if int(band.min()) != _POISON:
                raise WrongResultError(f"wrote out of bounds, {side} {self.name}")


class Operands:
    """Random inputs, poisoned outputs and the reference, shared by all of a workload's trials."""

    def __init__(self, workload: Workload, device: Device, seed: int) -> None:
        self.workload, self.device = workload, device
        op = get_operator(workload.op)
        self._specs = op.inputs(workload)
        self._inputs = [Guarded(t, device.target) for t in self._specs if t.shape and not t.within]
        self._outputs = [Guarded(operand, device.target) for operand in op.outputs(workload)]
        self._given: dict[str, Any] = {each.name: each.tensor for each in self._inputs}
        self._given |= op.numbers(workload)
        inputs = self._in_order(self._given)
        op.fill(workload, inputs, torch.Generator(device.target).manual_seed(seed))
        self._checksums = [guarded.checksum() for guarded in self._inputs]
        self._expected = op.reference(workload, inputs)
        self._derived: dict[Derivation, dict[int, Tensor]] = {}
        self.arguments = [*inputs, *(guarded.tensor for guarded in self._outputs)]

    def _in_order(self, given: Mapping[str, Any]) -> list[Any]:
        return [
            given[t.within][..., : t.shape[-1]] if t.within else given[t.name] for t in self._specs
        ]

    @cached_property
    def rotation(self) -> list[list[Tensor]]:
        """Argument lists that differ only in where their weights lie."""
        weights = [t.name for t in self._specs if t.weight and not t.within]
        copies = (
            self._given | {name: _clone(self._given[name]) for name in weights}
            for _ in range(weight_copies(self.workload, self.device) - 1)
        )
        outputs = self.arguments[len(self._specs) :]
        return [self.arguments] + [self._in_order(given) + outputs for given in copies]

    def derived(self, derivation: Derivation, rotated: bool = True) -> dict[int, Tensor]:
        """The weights in another layout, by their `id`s; if `rotated`, each copy of them."""
        made = self._derived.setdefault(derivation, {})
        weights = [index for index, operand in enumerate(self._specs) if operand.weight]
        for arguments in self.rotation if rotated else [self.arguments]:
            for index in weights:
                if id(weight := arguments[index]) not in made:
                    first = made.get(id(self.arguments[index]))
                    made[id(weight)] = derivation.make(weight) if first is None else first.clone()
        return made

    def poison_outputs(self) -> None:
        for output in self._outputs:
            output.poison()

    def check(self, tolerance: Tolerance, scratch: Sequence[Guarded] = ()) -> None:
        """Raise `WrongResultError` unless the last call wrote the right values, and no others."""
        for guarded in (*self._outputs, *scratch):
            guarded.check_bands()
        for guarded, checksum in zip(self._inputs, self._checksums, strict=True):
            if guarded.checksum() != checksum:
                raise WrongResultError(f"wrote to its input {guarded.name}")
        inputs, outputs = self.arguments[: len(self._specs)], self.arguments[len(self._specs) :]
        op = get_operator(self.workload.op)
        references = op.excusing_ties(self.workload, inputs, outputs, self._expected)
        for output, expected in zip(self._outputs, references, strict=True):
            compare(output.name, output.tensor, expected, tolerance)


def _clone(tensor: Tensor) -> Tensor:
    """By its bytes, since torch cannot copy fp4."""
    return tensor.view(torch.uint8).clone().view(tensor.dtype)


def compare(name: str, got: Tensor, expected: Tensor, tolerance: Tolerance) -> None:
    """Element by element, since one score for a whole matrix would hide a few wrong ones."""
    count, first = 0, None
    if got.element_size() == 1:
        got = low_precision.decode(got, torch.float32)
    chunks = zip(got.reshape(-1).split(_CHUNK), expected.reshape(-1).split(_CHUNK), strict=True)
    for index, (ours, theirs) in enumerate(chunks):
        excess = (ours - theirs).abs_().sub_(theirs.abs(), alpha=tolerance.relative)
        if not len(ours) or float(excess.max()) <= tolerance.absolute:  # false for NaN too
            continue
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        wrong = ~((excess <= tolerance.absolute) | is_same)
        if not wrong.any():
            continue
        count += int(wrong.sum())
        first = index * _CHUNK + int(wrong.byte().argmax()) if first is None else first
    if first is not None:
        # torch's own would import SymPy, and a busy machine would then report a timeout.
        at = tuple(int(i) for i in np.unravel_index(first, got.shape))
        raise WrongResultError(
            f"{count} of {got.numel()} elements of {name} are wrong; the first, at {list(at)},"
            f" is {float(got[at]):.6g} and should be {float(expected[at]):.6g}"
        )
