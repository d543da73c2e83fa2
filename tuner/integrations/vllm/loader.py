"""vLLM's own model loaders, which also hand the model to us as it is loaded."""

import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    DummyModelLoader,
    register_model_loader,
)

from tuner.checkpoints.configs import quantization_of
from tuner.integrations.vllm.log import log
from tuner.integrations.vllm.sparse import with_zeros
from tuner.integrations.vllm.takeover import Takeover, refusal


class _Tuning:
    _takeover: Takeover | None = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if reason := refusal(vllm_config, model_config):
            log.info("tir-tuner takes nothing: %s", reason)
        self._takeover = takeover = None if reason else Takeover(vllm_config)
        try:
            model: nn.Module = super().load_model(vllm_config, model_config, prefix)  # type: ignore[misc]
        finally:
            self._takeover = None
        if takeover:
            takeover.finish(model)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """Afterwards, vLLM repacks quantised weights for its own kernels."""
        super().load_weights(model, model_config)  # type: ignore[misc]
        if self._takeover:
            self._takeover.read(model)


class CheckpointLoader(_Tuning, DefaultModelLoader):  # type: ignore[misc]
    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        tensors: Iterator[tuple[str, Tensor]] = super().get_all_weights(model_config, model)
        stated = quantization_of(model_config.hf_config.to_dict()) or {}
        return with_zeros(tensors) if stated.get("sparsity_config") else tensors


class RandomLoader(_Tuning, DummyModelLoader):  # type: ignore[misc]
    pass


def register() -> None:
    """vLLM's registry would log two lines for each format."""
    formats = dict.fromkeys(("auto", "hf", "safetensors", "fastsafetensors"), CheckpointLoader)
    registry = logging.getLogger("vllm.model_executor.model_loader")
    level = registry.level
    registry.setLevel(logging.ERROR)
    for name, loader in {**formats, "dummy": RandomLoader}.items():
        register_model_loader(name)(loader)
    registry.setLevel(level)
