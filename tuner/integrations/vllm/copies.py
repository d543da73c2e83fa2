"""Low-bit and sparse weights in our own form, which are kept beside vLLM's."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from tuner.checkpoints.layouts import layout_of
from tuner.checkpoints.schemes import Quantization, Scheme, quantization
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.weights.saved import SavedWeight
from tuner.ops.weights.sparse.weight import sparsify
from tuner.patching.conversion import pattern_of

_MOST_OF_CACHE = 0.25  # the share of the KV cache's memory that copies may take


def linear_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """A tied head may be the embedding itself."""
    for name, layer in model.named_modules(remove_duplicate=False):
        is_head = isinstance(layer, ParallelLMHead) or name.endswith("lm_head")
        if (is_head or isinstance(layer, LinearBase)) and hasattr(layer, "quant_method"):
            yield name, layer


class Copies:
    def __init__(self, config: Any, device: torch.device) -> None:
        self._config, self._device = config, device
        self.kept: dict[nn.Module, SavedWeight] = {}
        self._room, self._left_out = float("inf"), 0
        self._stored = Quantization()
        with suppress(ValueError):  # a scheme that only vLLM has kernels for
            self._stored = quantization("", config.model_config.hf_config.to_dict())

    def read(self, model: nn.Module) -> None:
        """Pack the low-bit weights, while they still have their checkpoint's layout."""
        joined = getattr(model, "packed_modules_mapping", {})
        self._room = self._spare_bytes()
        for name, layer in linear_layers(model):
            parent, dot, last = name.rpartition(".")
            scheme = self._stored.scheme_of(parent + dot + joined.get(last, [last])[0])
            if scheme.codes:
                self._keep(layer, partial(self._low_bit, scheme, layer))

    def sparse(self, layer: nn.Module, weight: Tensor) -> SavedWeight | None:
        """Its pattern is found in the values, whatever the checkpoint says."""
        if pattern := pattern_of(weight):
            self._keep(layer, partial(sparsify, weight, pattern))
        return self.kept.get(layer)

    def notes(self) -> list[str]:
        size = sum(weight.nbytes for weight in self.kept.values())
        return [f"Packed copies of weights take {size >> 20} MiB"] * bool(size) + [
            f"{self._left_out} layers stay vLLM's, since their copies would crowd the KV cache"
        ] * bool(self._left_out)

    def _keep(self, layer: nn.Module, pack: Any) -> None:
        if self._room <= 0:
            self._left_out += 1
            return
        with suppress(KeyError, TypeError, ValueError):  # such a layer stays vLLM's
            self.kept[layer] = weight = pack()
            self._room -= weight.nbytes

    def _low_bit(self, scheme: Scheme, layer: nn.Module) -> Any:
        given = {name: own.data for name, own in layer.named_parameters(recurse=False)}
        layout, parts = layout_of(scheme, given), {}
        for name, shape, dtypes in layout.parts():
            if given[name].dtype not in dtypes or given[name].numel() != torch.Size(shape).numel():
                raise ValueError(f"vLLM holds {name} in another form")
            parts[name] = given[name].reshape(shape)
        if "g_idx" in parts:  # a rank numbers its groups as the whole layer does
            parts["g_idx"] = parts["g_idx"] - parts["g_idx"].min()
        return layout.packed(parts, str(find_dtype(self._config.model_config.dtype))).weight

    def _spare_bytes(self) -> float:
        """From sizes alone, so that every start finds the same."""
        if self._device.type != "cuda":
            return float("inf")
        whole = torch.cuda.get_device_properties(self._device).total_memory
        allowed = whole * self._config.cache_config.gpu_memory_utilization
        return float(_MOST_OF_CACHE * (allowed - torch.cuda.memory_allocated(self._device)))
