"""Sparse checkpoints of compressed-tensors, which vLLM refuses. It is given them as dense ones."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.platforms import current_platform

from tuner.checkpoints.layouts import expanded

_PARTS = ("compressed", "bitmask", "shape")


class SparseConfig(CompressedTensorsConfig):  # type: ignore[misc]
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if (config.get("sparsity_config") or {}).get("format") == "sparse-bitmask":
            raise ValueError("tir-tuner reads sparse-24-bitmask and dense, but not sparse-bitmask")
        return super().from_config({**config, "sparsity_config": None})


def register() -> None:
    register_quantization_config("compressed-tensors")(SparseConfig)


def with_zeros(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's tensors, with a weight in place of each one's values, bitmask and shape."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        layer, _, part = name.rpartition(".")
        if part not in _PARTS:
            yield name, tensor
        elif part != "shape":
            (parts := waiting.setdefault(layer, {}))[part] = tensor
            if len(parts) == 2:
                yield f"{layer}.weight", _weight(layer, **waiting.pop(layer))
    for layer, parts in waiting.items():
        raise ValueError(f"{layer} has only {', '.join(parts)}; it needs compressed and bitmask")


def _weight(layer: str, compressed: Tensor, bitmask: Tensor) -> Tensor:
    try:
        device = current_platform.device_type  # a CPU would take a minute over a 7B model
        return expanded(compressed.to(device), bitmask.to(device), 2 * compressed.shape[1])
    except ValueError as error:
        raise ValueError(f"{layer}: {error}") from None
