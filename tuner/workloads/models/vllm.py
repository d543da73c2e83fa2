"""What our vLLM plug-in calls for a model. Its own functions are run, on weights with no memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tuner.api.operators import moe, paged_attention, topk_gating
from tuner.checkpoints.schemes import Quantization, Scheme
from tuner.integrations.engine import batches, sizes
from tuner.integrations.engine.decoder import Cache, Decoder, Layer, Norm
from tuner.integrations.engine.dry_run import workloads_of
from tuner.integrations.engine.products import Product
from tuner.ops import get_operator
from tuner.ops.core.dtypes import DTYPES, FLOATS, find_dtype
from tuner.ops.weights.lowbit.format import LowBitFormat, find_codes, stored_group
from tuner.ops.weights.lowbit.weight import DEFAULT_GROUPS, LowBitWeight
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity
from tuner.ops.weights.sparse.weight import SparseWeight
from tuner.workloads.entries import Entry, Request
from tuner.workloads.models.sharding import HEADS, sharded

_TYPES = ("llama", "qwen2", "qwen3", "qwen3_moe")
_PAGE, _VOCABULARY_STEP = 16, 64  # vLLM's defaults
_META = torch.device("meta")


def entries(
    request: Request, name: str, fields: Mapping[str, Any], stored: Quantization, floats: str
) -> Iterator[Entry]:
    if fields.get("model_type") not in _TYPES:
        raise ValueError(
            f"--via vllm lists the model types {', '.join(_TYPES)}, and not"
            f" {fields.get('model_type')}; start vLLM once, and then run `tuner search --misses`"
        )
    if request.layers:
        raise ValueError("--via vllm takes no --layers")
    shape = {"num_key_value_heads": fields[HEADS], **fields}
    shape |= sharded(shape, request.tp)
    for dtype, pattern in product(request.dtypes or [""], request.sparsities or [""]):
        own = find_dtype(dtype) if find_dtype(dtype) in FLOATS else floats
        schemes = partial(_scheme, stored, dtype, pattern)
        model = _Model(shape, DTYPES[str(own)].torch, schemes, request)
        for tokens in request.rows or sizes.RACED:
            for found in (w for run in model.runs(tokens) for w in workloads_of(run)):
                if request.wants(op := get_operator(found.op)):
                    yield Entry(op, found.shape, found.dtype, found.options, found.sparsity, name)


def _scheme(stored: Quantization, dtype: str, pattern: str, path: str) -> Scheme:
    """Flags stand for the checkpoint that llm-compressor would make, which keeps these floats."""
    if path == "lm_head" or path.endswith(".gate"):
        return stored.scheme_of(path) if path == "lm_head" and not dtype else Scheme()
    scheme = stored.scheme_of(path)
    if (own := find_dtype(dtype)) in ("fp8", "int8"):
        scheme = scheme if scheme.dtype == own else Scheme(own, w_scale="row")
    elif codes := dtype and find_codes(dtype):
        scheme = Scheme(codes=codes, span=DEFAULT_GROUPS.get(codes, -1))
    elif dtype and own not in FLOATS:
        raise ValueError(f"--via vllm takes no --dtype {dtype}")
    return replace(scheme, sparsity=parse_sparsity(pattern)) if pattern else scheme


class _Model:
    """One rank's first layer, and its head."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        dtype: torch.dtype,
        schemes: Callable[[str], Scheme],
        request: Request,
    ) -> None:
        self._fields, self._dtype, self._schemes, self._tp = fields, dtype, schemes, request.tp
        hidden, dim, kind = fields["hidden_size"], fields["head_dim"], fields["model_type"]
        heads = fields[HEADS], fields["num_key_value_heads"], fields["num_key_value_heads"]
        norm, head_norm = (
            Norm(self._empty(size), fields.get("rms_norm_eps", 1e-6)) for size in (hidden, dim)
        )
        has_bias = bool(fields.get("attention_bias"))
        self._layer = Layer(
            norm,
            self._product(
                "self_attn.q_proj", sum(heads) * dim, hidden, has_bias or kind == "qwen2"
            ),
            heads,
            (head_norm, head_norm) if kind.startswith("qwen3") else None,
            self._cache,
            lambda q, k, v: q,
            self._product("self_attn.o_proj", hidden, heads[0] * dim, has_bias and kind == "llama"),
            norm,
        )
        self._products = [self._layer.qkv, self._layer.out]
        if experts := fields.get("num_experts") or fields.get("num_local_experts", 0):
            self._layer.experts = lambda x: x
            self._products.append(self._product("mlp.gate", experts, hidden))
        else:
            width, has_bias = fields["intermediate_size"], bool(fields.get("mlp_bias"))
            self._layer.gate_up = self._product("mlp.gate_proj", 2 * width, hidden, has_bias)
            self._layer.down = self._product("mlp.down_proj", hidden, width, has_bias)
            self._products += self._layer.gate_up, self._layer.down
        words = -(-fields["vocab_size"] // _VOCABULARY_STEP) * _VOCABULARY_STEP // self._tp
        self._head, self._experts = self._product("lm_head", words, hidden), experts
        self._decoder = Decoder(
            [self._layer] * 2, norm, self._empty(1, dim), request.target == "cuda"
        )

    def runs(self, tokens: int) -> Iterator[Callable[[], object]]:
        is_batch, longest = tokens <= sizes.MOST_SEQUENCES, sizes.RACED[-1]
        for own in self._products + [self._head] * is_batch:
            x = self._empty(tokens, own.columns)
            yield (
                partial(own.ours, x)
                if not own.takes_codes
                else partial(own.ours, *self._codes(own, x))
            )
        x = self._empty(tokens, self._fields["hidden_size"])
        if self._experts:
            yield partial(self._mixed, x)
        if self._tp == 1:
            yield partial(self._decoder.run, x, self._empty(tokens, dtype=torch.int64))
        found = [*batches.decoding(tokens, longest)][:1] * is_batch
        if tokens > sizes.MOST_GRAPHED:
            found += batches.prompting(tokens, longest, sizes.MOST_SEQUENCES)
        yield from (partial(self._attended, batch) for batch in found)

    def _codes(self, own: Product, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = 1 if own.input_scale is not None else len(x)
        return x.to(own.codes), self._empty(rows, 1, dtype=torch.float32)

    def _attended(self, batch: batches.Batch) -> Tensor:
        most = batches.MOST_CACHE_BYTES // (2 * self._pages(1)[0].nbytes)
        table, lens, starts, pages = batch.tables(_PAGE, most, _META)
        q = self._empty(sum(batch.queries), self._layer.heads[0], self._fields["head_dim"])
        return paged_attention(
            q, *self._pages(pages), table, lens, None if batch.decodes else starts
        )

    def _mixed(self, x: Tensor) -> None:
        fields, count = self._fields, self._experts
        is_renormalized = bool(fields.get("norm_topk_prob"))
        routed = topk_gating(
            self._empty(len(x), count), fields["num_experts_per_tok"], is_renormalized
        )
        scheme = self._schemes("model.layers.0.mlp.experts.0.down_proj")
        if scheme.codes:  # such experts stay vLLM's
            return
        width, hidden = fields["moe_intermediate_size"], fields["hidden_size"]
        shapes, dtype = ((2 * width, hidden), (hidden, width)), scheme.dtype
        gate_up, down = (
            self._empty(count, *own, dtype=DTYPES[dtype].torch if dtype else None) for own in shapes
        )
        first, second = (
            self._empty(count, *scheme.scale_shape(*own), dtype=torch.float32) if dtype else None
            for own in shapes
        )
        moe(x, gate_up, down, *routed, gate_up_scale=first, down_scale=second)

    def _cache(self, tokens: int) -> Cache:
        return Cache(*self._pages(-(-tokens // _PAGE)), self._empty(tokens, dtype=torch.int64))

    def _pages(self, count: int) -> tuple[Tensor, Tensor]:
        keys = self._empty(count, _PAGE, self._layer.heads[1], self._fields["head_dim"])
        return keys, keys

    def _product(self, path: str, n: int, k: int, has_bias: bool = False) -> Product:
        scheme = self._schemes(path if path == "lm_head" else f"model.layers.0.{path}")
        bias, floats = self._empty(n) if has_bias else None, str(find_dtype(self._dtype))
        if scheme.codes:
            format = LowBitFormat(
                scheme.codes, floats, stored_group(scheme.span), scheme.zero_points
            )
            data = self._empty(*format.packed_shape(n, k), dtype=torch.int8)
            return Product(LowBitWeight(data, n, k, format), self._dtype, bias)
        name = scheme.dtype or floats
        weight: Any = self._empty(n, k, dtype=DTYPES[name].torch)
        if scheme.sparsity != DENSE:
            shape = sparse_format.packed_shape(n, k, name, PATTERNS[scheme.sparsity])
            weight = SparseWeight(
                self._empty(*shape, dtype=torch.int8), n, k, name, scheme.sparsity
            )
        if not scheme.dtype:
            return Product(weight, self._dtype, bias)
        scale = self._empty(*scheme.scale_shape(n, k), dtype=torch.float32)
        fixed = self._empty(1, dtype=torch.float32) if scheme.static else None
        takes_codes = scheme.dtype == "fp8" and scheme.w_scale != "block"
        return Product(weight, self._dtype, bias, scale, fixed, takes_codes, fast_accum=takes_codes)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._dtype, device=_META)
