"""Paged attention, in place of FlashAttention's and on its cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata

from tuner.api.operators import paged_attention
from tuner.integrations.engine import batches, sizes
from tuner.integrations.engine.sites import Case, Site

_TOLERANCE, _IN_A_RACE = 0.02, 4


def is_usual(layer: Any) -> bool:
    """Whether it is FlashAttention's causal attention, on its own unquantised cache."""
    impl = getattr(layer, "impl", None)
    return (
        type(layer) is Attention
        and type(impl).__name__ == "FlashAttentionImpl"
        and (layer.attn_type, layer.head_size_v) == (AttentionType.DECODER, layer.head_size)
        and layer.kv_cache_dtype == "auto"
        and layer.kv_sharing_target_layer_name is None
        and layer.impl.alibi_slopes is None
        and layer.impl.dcp_world_size == 1
    )


def halves(kv_cache: Tensor) -> tuple[Tensor, ...]:
    """The keys and the values, each as [pages, page, heads, dim]."""
    return kv_cache.transpose(1, 2).chunk(2, -1)


def new_cache(layer: Any, slots: int, page: int) -> Tensor:
    """An empty cache with so many slots or more, laid out as vLLM's will be."""
    backend, heads = layer.attn_backend, (layer.num_kv_heads, layer.head_size)
    shape = backend.get_kv_cache_shape(-(-slots // page), page, *heads)
    order = backend.get_kv_cache_stride_order()
    stored = layer._k_scale.new_empty([shape[at] for at in order], dtype=layer.kv_cache_torch_dtype)
    return stored.permute([*map(order.index, range(len(order)))])  # type: ignore[no-any-return]


def kinds(config: Any, model: nn.Module) -> Iterator["Kind"]:
    if config.model_config.is_mm_prefix_lm or config.model_config.rswa_window is not None:
        return
    alike = defaultdict[object, list[Any]](list)
    for layer in filter(is_usual, model.modules()):
        impl: Any = layer.impl
        heads = impl.num_heads, impl.num_kv_heads, impl.head_size
        alike[heads, layer.sliding_window, impl.logits_soft_cap, impl.sinks is None].append(layer)
    for layers in alike.values():
        # A graph of a whole mixed step is captured from batches that may look like decoding.
        if config.compilation_config.cudagraph_mode != CUDAGraphMode.FULL:
            yield Kind(config, layers, decodes=True)
        yield Kind(config, layers, decodes=False)


class Kind:
    """Layers that attend alike, in the steps that only decode, or else in those with prompts."""

    def __init__(self, config: Any, layers: Sequence[Any], decodes: bool) -> None:
        self._config, self._layers, self._decodes = config, layers, decodes
        first, limits = layers[0], config.scheduler_config
        self._stock, self._device = first.impl.forward, first._k_scale.device
        self._spec = first.get_kv_cache_spec(config)
        graphed = max(config.compilation_config.max_cudagraph_capture_size or 0, sizes.MOST_GRAPHED)
        raced = [own for own in sizes.up_to(limits.max_num_batched_tokens) if own > graphed]
        raced = sizes.up_to(limits.max_num_seqs) if decodes else raced
        label = f"{'decoding' if decodes else 'prefill'} attention"
        label += f" in a window of {first.sliding_window}" * bool(first.sliding_window)
        rival = first.impl.vllm_flash_attn_version
        self.site = Site(label, raced, self._cases, self._device, _TOLERANCE, rival)

    def install(self) -> None:
        for layer in self._layers if self.site.won else ():
            layer.impl.forward = partial(self._forward, layer.impl.forward)

    def _forward(
        self, stock: Any, layer: Any, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor,
        step: Any, output: Tensor, **scales: Any,
    ) -> Any:  # fmt: skip
        is_plain = step is not None and all(own is None for own in scales.values())
        if not (is_plain and self._takes(step, len(q), kv_cache)):
            return stock(layer, q, k, v, kv_cache, step, output, **scales)
        given = kv_cache, step.block_table, step.seq_lens
        if self._decodes:
            count = step.num_actual_tokens
            _attend(layer, q[:count], *given, None, output[:count])
        else:
            _attend(layer, q, *given, step.query_start_loc, output)
        return output

    def _takes(self, step: Any, rows: int, kv_cache: Tensor) -> bool:
        """`rows` counts any padding too."""
        batch = len(step.seq_lens)
        return bool(
            self._decodes == (step.max_query_len == 1)
            and (step.num_actual_tokens == batch or not self._decodes)
            and step.causal is True
            and not step.use_cascade
            and (kv_cache.shape[2], len(step.block_table)) == (self._spec.block_size, batch)
            and self.site.is_ours(batch if self._decodes else rows, batch)
        )

    def _cases(self, tokens: int) -> Iterator[Case]:
        longest = min(self._config.model_config.max_model_len, sizes.RACED[-1])
        found = batches.prompting(tokens, longest, self._config.scheduler_config.max_num_seqs)
        return map(self._case, batches.decoding(tokens, longest) if self._decodes else found)

    def _case(self, batch: batches.Batch) -> Case:
        layer, spec = self._layers[0], self._spec
        most = batches.MOST_CACHE_BYTES // spec.page_size_bytes
        table, lens, starts, pages = batch.tables(spec.block_size, most, self._device)
        # As for products, a short call is raced several times in a row, each on a cache of its own.
        calls = _IN_A_RACE if batch.decodes and _IN_A_RACE * pages <= most else 1
        caches = [new_cache(layer, pages * spec.block_size, spec.block_size) for _ in range(calls)]
        shape = sum(batch.queries), layer.num_heads, layer.head_size
        q, ours, theirs = caches[0].new_empty(3, *shape)
        given = table, lens, None if batch.decodes else starts

        @cache
        def step() -> Any:
            """Only a race needs values, and the metadata that vLLM would build for them."""
            for tensor in (q, *caches):
                tensor.normal_()
            longest = self._config.model_config.max_model_len if batch.decodes else max(batch.keys)
            common = CommonAttentionMetadata(
                query_start_loc=starts, query_start_loc_cpu=starts.cpu(), seq_lens=lens,
                num_reqs=len(lens), num_actual_tokens=len(q), max_query_len=max(batch.queries),
                max_seq_len=longest, block_table_tensor=table, slot_mapping=lens.long(),
            )  # fmt: skip
            builder = layer.attn_backend.get_builder_cls()
            return builder(spec, [layer.layer_name], self._config, self._device).build(0, common)

        def run_ours() -> Tensor:
            step()
            return [_attend(layer, q, own, *given, ours) for own in caches][-1]

        def run_theirs() -> Any:
            return [self._stock(layer, q, q, q, own, step(), theirs) for own in caches][-1]

        return Case(run_theirs, run_ours, partial(_attend, layer, q, caches[0], *given, None))


def _attend(
    layer: Any, q: Tensor, kv_cache: Tensor, table: Tensor, lens: Tensor, starts: Tensor | None,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    (keys, values), impl = halves(kv_cache), layer.impl
    return paged_attention(
        q, keys, values, table, lens, starts, scale=impl.scale, window=layer.sliding_window,
        softcap=impl.logits_soft_cap or None, sinks=None if impl.sinks is None else impl.sinks.data,
        out=out,
    )  # fmt: skip
