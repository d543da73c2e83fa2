"""Whole steps by our fused kernels, in place of vLLM's compiled model.

vLLM compiles one graph for every number of tokens, and fusions inside it could not be given back
where they lose. So that graph stays as it is, and a step is either wholly it or wholly ours.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, override_forward_context, set_forward_context
from vllm.model_executor.layers.attention.attention import (
    get_attention_context,
    unified_attention_with_output,
)

from tuner.integrations.engine import sizes
from tuner.integrations.engine.decoder import Cache, Decoder, Layer, Norm
from tuner.integrations.engine.products import Product
from tuner.integrations.engine.sites import Case, Site
from tuner.integrations.vllm import attention
from tuner.runtime.dispatch import device_of

# `Decoder` computes what the forward of each of these does.
_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")
_ROPES = ("RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding")
_PADDED_TO, _PADDED_FROM = 64, 1024  # tokens


class Steps:
    @classmethod
    def of(cls, config: Any, model: Any, products: Mapping[nn.Module, Product]) -> Self | None:
        parallel, kind = config.parallel_config, type(model)
        is_known = kind.__name__ in _MODELS and kind.__module__.startswith("vllm.")
        is_alone = parallel.world_size_across_dp == 1 and not parallel.use_ubatching
        if not (is_known and is_alone) or config.speculative_config:
            return None
        blocks = model.model.layers
        rope = blocks[0].self_attn.rotary_emb
        is_usual = type(rope).__name__ in _ROPES and rope.is_neox_style
        if not is_usual or rope.rotary_dim != rope.head_size:
            return None
        if not all(_is_usual(block, rope, products) for block in blocks):
            return None
        layers = [_layer(config, block, products) for block in blocks]
        angles = rope.cos_sin_cache.to(config.model_config.dtype)
        on_hopper = device_of(angles.device).has("wgmma")
        return cls(config, model, Decoder(layers, _norm(model.model.norm), angles, on_hopper))

    def __init__(self, config: Any, model: Any, decoder: Decoder) -> None:
        self._config, self._model, self._decoder = config, model, decoder
        self._stock, self._warm = model.forward, set[int]()
        self._decide: Callable[[], None] | None = None
        compilation = config.compilation_config
        has_graphs = compilation.cudagraph_mode != CUDAGraphMode.NONE
        self._graphed = (compilation.max_cudagraph_capture_size or 0) * has_graphs
        self._most = config.scheduler_config.max_num_batched_tokens
        raced = sizes.up_to(self._most)
        rival = len(decoder.layers), str(compilation.mode), self._graphed
        self.site = Site("fused steps", raced, self._cases, decoder.angles.device, None, rival)

    def install(self, decide: Callable[[], None]) -> None:
        """`decide` is called after the first step, in which vLLM compiles."""
        self._decide, self._model.forward = decide, self._forward

    def _forward(
        self, input_ids: Tensor | None, positions: Tensor, intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:  # fmt: skip
        given = input_ids, positions, intermediate_tensors, inputs_embeds
        if decide := self._decide:
            self._decide, y = None, self._stock(*given)
            decide()
            return y
        tokens = len(positions)
        if tokens > self._graphed:
            padded = (
                min(tokens + -tokens % _PADDED_TO, self._most) if tokens > _PADDED_FROM else tokens
            )
            if self.site.is_ours(padded):
                return self._padded(padded, input_ids, positions, inputs_embeds)
        elif get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE:
            is_ours = self.site.is_ours(tokens)
            if is_ours and torch.cuda.is_current_stream_capturing():
                return self._ours(self._decoder, input_ids, positions, inputs_embeds)
            if is_ours and tokens not in self._warm:  # vLLM warms up, and may capture either way
                self._warm.add(tokens)
                self._ours(self._decoder, input_ids, positions, inputs_embeds)
        return self._stock(*given)

    def _ours(
        self, decoder: Decoder, ids: Tensor | None, positions: Tensor, x: Tensor | None = None
    ) -> Tensor:
        return decoder.run(self._model.embed_input_ids(ids) if x is None else x, positions)

    def _padded(self, size: int, ids: Tensor | None, positions: Tensor, x: Tensor | None) -> Tensor:
        """Each new number of tokens costs the host milliseconds once, so few of them are run."""
        context, tokens = get_forward_context(), len(positions)
        if size == tokens:
            return self._ours(self._decoder, ids, positions, x)
        pad = partial(nn.functional.pad, pad=(0, size - tokens))
        shared = cache(partial(pad, value=-1))  # layers have the same tensor of slots
        slots = {name: shared(own) for name, own in context.slot_mapping.items()}
        x = self._model.embed_input_ids(ids) if x is None else x
        with override_forward_context(replace(context, slot_mapping=slots, is_padding=None)):
            return self._decoder.run(pad(x, pad=(0, 0, 0, size - tokens)), pad(positions))[:tokens]

    def _cases(self, tokens: int) -> Iterator[Case]:
        """Both sides write to a spare cache. With no metadata, their attention gives zeros."""
        config, decoder = self._config, self._decoder
        device, limits = decoder.angles.device, config.model_config
        ids = torch.randint(limits.get_vocab_size(), (tokens,), dtype=torch.int32, device=device)
        slots = torch.arange(tokens, device=device)
        layers = [block.self_attn.attn for block in self._model.model.layers]
        spare = attention.new_cache(layers[0], tokens, config.cache_config.block_size)
        mapping = {layer.layer_name: slots for layer in layers}
        positions, own = slots % limits.max_model_len, [layer.kv_cache for layer in layers]

        def step(forward: Callable[..., Tensor], *given: Any) -> Tensor:
            with set_forward_context(None, config, num_tokens=tokens, slot_mapping=mapping):
                return forward(*given, ids, positions)

        outline = replace(decoder, layers=_outline(decoder.layers))
        try:
            for layer in layers:
                layer.kv_cache = spare
            yield Case(
                partial(step, self._stock),
                partial(step, self._ours, decoder),
                partial(step, self._ours, outline),
                in_graph=tokens <= self._graphed,
            )
        finally:
            for layer, pages in zip(layers, own, strict=True):
                layer.kv_cache = pages


def _outline(layers: Sequence[Layer]) -> list[Layer]:
    """The first layer and one of each kind, without what vLLM or another site runs."""

    def kind(layer: Layer) -> object:
        products = layer.qkv, layer.out, layer.gate_up, layer.down
        return repr(
            [own and (own.rows, own.codes, getattr(own.weight, "packing", 0)) for own in products]
        )

    def outlined(layer: Layer) -> Layer:
        products = {n: own.outlined() for n, own in vars(layer).items() if isinstance(own, Product)}
        parts: Any = products | {"experts": layer.experts and (lambda x: x)}
        return replace(layer, attend=lambda q, k, v: q, **parts)

    return [*map(outlined, [layers[0], *{kind(layer): layer for layer in layers[1:]}.values()])]


def _is_usual(block: Any, rope: Any, products: Mapping[nn.Module, Product]) -> bool:
    heads, mlp = block.self_attn, block.mlp
    linear = [heads.qkv_proj, heads.o_proj]
    if not hasattr(mlp, "experts"):
        linear += [mlp.gate_up_proj, mlp.down_proj]
    is_known = all(own in products for own in linear) and heads.rotary_emb is rope
    return is_known and attention.is_usual(heads.attn)


def _norm(norm: Any) -> Norm:
    return Norm(norm.weight.data, float(norm.variance_epsilon))


def _layer(config: Any, block: Any, products: Mapping[nn.Module, Product]) -> Layer:
    heads, mlp = block.self_attn, block.mlp
    layer = Layer(
        _norm(block.input_layernorm),
        products[heads.qkv_proj],
        (heads.num_heads, heads.num_kv_heads, heads.num_kv_heads),
        (_norm(heads.q_norm), _norm(heads.k_norm)) if hasattr(heads, "q_norm") else None,
        partial(_cache, heads.attn, config.cache_config.block_size),
        partial(_attend, heads.attn.layer_name),
        products[heads.o_proj],
        _norm(block.post_attention_layernorm),
    )
    if hasattr(mlp, "experts"):
        return replace(layer, experts=mlp)
    return replace(layer, gate_up=products[mlp.gate_up_proj], down=products[mlp.down_proj])


def _cache(layer: Any, page: int, tokens: int) -> Cache:
    """A step that only warms up has no slots, and there may be no cache yet."""
    slots, pages = get_forward_context().slot_mapping.get(layer.layer_name), layer.kv_cache
    if slots is None:
        pages = attention.new_cache(layer, 1, page)
        slots = torch.full((tokens,), -1, device=pages.device)
    elif len(slots) != tokens:
        slots = nn.functional.pad(slots, (0, tokens - len(slots)), value=-1)
    keys, values = attention.halves(pages)
    return Cache(keys, values, slots)


def _attend(name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    output = torch.empty_like(q)
    unified_attention_with_output(q, k, v, output, name)
    if (step := get_attention_context(name)[0]) and step.num_actual_tokens < len(q):
        output[step.num_actual_tokens :].zero_()  # FlashAttention leaves the padding as it was
    return output
