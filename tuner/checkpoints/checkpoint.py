"""A checkpoint as the loader takes it, whatever its files are."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tuner.checkpoints.layouts import Packed
from tuner.checkpoints.schemes import Scheme
from tuner.ops.core.dtypes import FLOATS


@dataclass(frozen=True)
class PackedLayer:
    """A weight that never becomes floats. None of it has been read yet."""

    tensor: str  # the one with its codes, for messages
    shape: tuple[int, ...]  # [N, K], or that of a weight of experts
    flaw: str | None  # of its other tensors, given that shape
    read: Callable[[torch.device, str], Packed]  # onto a device, for a model of a type
    is_optional: bool = False  # whether it is plain floats, which any module may take as they are
    embeds: bool = False  # whether an embedding may hold it
    scheme: Scheme = field(default_factory=Scheme)


@dataclass
class Checkpoint:
    """Tensors and layers have the names that transformers reads."""

    config: dict[str, Any]
    plain: dict[str, Tensor]
    packed: dict[str, PackedLayer]  # by the name of the weight that each stands for
    floats: tuple[str, ...] = FLOATS  # the types that it can run in
    generation: dict[str, Any] | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)  # that are not as the config says
