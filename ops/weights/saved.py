"""What every packed weight that users hold can do: move between devices, and be saved."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from tuner.ops.weights.packed import PackedWeight


class SavedWeight(PackedWeight, ABC):
    """It is saved as `header`, whose numbers start with the format's version, and `data`."""

    kind: ClassVar[str]  # as messages call it
    version: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls.__module__ = "tuner"  # the name that files hold
        torch.serialization.add_safe_globals([cls])

    def _set_format(self, *format: int | str) -> None:
        self.format, self.packing = format, " ".join(map(str, (self.kind, *format)))

    @classmethod
    def around(cls, data: Tensor, packing: str) -> Self:
        """The weight that has this `data` and `packing`. Nothing is copied."""
        _, n, k, *names = packing.split(" ")
        return cls._of(data, int(n), int(k), *names)

    @classmethod
    def _of(cls, data: Tensor, *format: Any) -> Self:
        return cls(data, *format)  # type: ignore[call-arg]

    @abstractmethod
    def _saved(self) -> tuple[list[int], Tensor]:
        """Return the header's numbers after the version, and the data."""

    @classmethod
    @abstractmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        """Reverse `_saved`, for data called `name`. Return None if the numbers make no sense."""

    def to(self, device: str | torch.device | int, non_blocking: bool = False) -> Self:
        """The same weight on a device."""
        if isinstance(device, torch.dtype | Tensor):
            raise TypeError(f"to() takes a device, not {device!r}; pack a converted weight")
        with torch.inference_mode(False):  # so that writes to it are counted
            data = self.data.to(device, non_blocking=non_blocking)
        return self if data is self.data else self._holding(data)

    def _holding(self, data: Tensor) -> Self:
        moved = copy.copy(self)
        moved.data = data
        return moved

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: torch.device | int | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors, for safetensors and the like."""
        numbers, data = self._saved()
        header = torch.tensor([self.version, *numbers], device="cpu")
        return {f"{prefix}header": header, f"{prefix}data": data}

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The weight that `state_dict` gave these for; other names are ignored."""
        header, data = (cls._entry(tensors, prefix + name) for name in ("header", "data"))
        whole = header.dtype == torch.int64 and header.dim() == 1
        numbers = header[:16].tolist() if whole else []
        if numbers and numbers[0] > cls.version:
            raise ValueError(
                f"this {cls.kind} weight has format version {numbers[0]}, and this tir-tuner reads"
                f" up to {cls.version}; upgrade it"
            )
        sound = numbers and numbers[0] == cls.version and min(numbers) >= 0
        if weight := cls._loaded(numbers[1:], data, f"{prefix}data") if sound else None:
            return weight
        shown = numbers or f"{header.dtype} {list(header.shape)}"
        raise ValueError(f"the {cls.kind} weight's header is damaged: {shown}")

    @classmethod
    def _entry(cls, tensors: Any, name: str) -> Tensor:
        found = tensors.get(name) if isinstance(tensors, Mapping) else None
        if not isinstance(found, Tensor):
            raise ValueError(f"this is no saved {cls.__name__}: it has no tensor named {name!r}")
        return found

    def __getstate__(self) -> dict[str, Tensor]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Tensor]) -> None:
        vars(self).update(vars(self.from_state_dict(state)))


def in_place(data: Tensor) -> Tensor:
    """Loaded data as kernels read it. A view into a mapped file may lie anywhere."""
    is_aligned = data.is_contiguous() and data.data_ptr() % 16 == 0
    return data.detach() if is_aligned else data.contiguous().clone()


def check_matrix(w: Any) -> None:
    """Raise unless w is a matrix that has values to pack."""
    if not isinstance(w, Tensor) or w.layout != torch.strided:
        kind = w.layout if isinstance(w, Tensor) else type(w).__name__
        raise TypeError(f"w must be a dense torch.Tensor, not {kind}")
    if w.is_meta:
        raise ValueError("w is on meta, so it has no values to pack")
    if w.dim() != 2:
        raise ValueError(f"w has shape {tuple(w.shape)}; it must be [N, K]")
