"""The linear layers and the head, as sites."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFP8ScaledMMLinearKernel
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tuner.integrations.engine import sizes
from tuner.integrations.engine.products import Product
from tuner.integrations.engine.sites import Case, Site
from tuner.integrations.vllm.copies import Copies, linear_layers
from tuner.integrations.vllm.cuts import BlocksCut, Cut, PlainCut, RowsCut
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.gemm.options import BLOCK

_PLAIN = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_IN_A_RACE = 4  # layers, one after another, as long as their products are short


class Linears:
    def __init__(self, config: Any, model: nn.Module, copies: Copies) -> None:
        self._config, self._copies = config, copies
        self.products: dict[nn.Module, Product] = {}
        kinds, owners = defaultdict[object, list[Cut]](list), set()
        names: dict[Cut, str] = {}
        # These passes of vLLM's fuse its own products with their communication.
        layers = (
            () if config.compilation_config.pass_config.fuse_gemm_comms else linear_layers(model)
        )
        for name, layer in layers:
            if (cut := self._cut(layer)) and id(cut.owner) not in owners:
                owners.add(id(cut.owner))
                self.products[layer], names[cut] = cut.product, name.rpartition(".")[2]
                cut.product.chosen = cut.in_step
                kinds[names[cut], _form(cut.product), _rival(cut)].append(cut)
        self._cuts = [*names]
        self.sites = [self._site(names[cuts[0]], cuts) for cuts in kinds.values()]

    def install(self, model: nn.Module) -> None:
        """A layer whose kernels never won is left as it was, and its copy is dropped."""
        for cut in self._cuts:
            if cut.site.won:
                cut.install()
            elif self._copies.kept.pop(cut.layer, None):
                cut.product.weight = None
        for layer in self._copies.kept.keys() - self.products.keys():
            del self._copies.kept[layer]
        if self._copies.kept:
            model.load_weights = _refuse_new_weights  # type: ignore[assignment]
        if taken := [at for at, cut in enumerate(self._cuts) if cut.site.won]:
            self._config.additional_config["tir-tuner"] = taken  # vLLM's compile cache hashes this

    def _site(self, name: str, cuts: Sequence[Cut]) -> Site:
        first, limits = cuts[0], self._config.scheduler_config
        is_head = not isinstance(first.layer, LinearBase)
        raced = sizes.up_to(limits.max_num_seqs if is_head else limits.max_num_batched_tokens)
        # An activation that is quantised twice over differs by a few per cent.
        tolerance = 0.02 if first.product.scale is None else 0.08
        label = f"{name} {_form(first.product)}"
        site = Site(
            label, raced, partial(_cases, cuts), first.handle.device, tolerance, _rival(first)
        )
        for cut in cuts:
            cut.site, cut.product.is_ours = site, site.is_ours
        return site

    def _cut(self, layer: Any) -> Cut | None:
        method, dtype = layer.quant_method, self._config.model_config.dtype
        is_left = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        is_left = is_left or getattr(layer, "skip_bias_add", False)
        bias = None if is_left else _data(layer, "bias")
        if packed := self._copies.kept.get(layer):
            return Cut(layer, method, Product(packed, dtype, bias))
        if (weight := _data(layer, "weight")) is None or weight.dim() != 2:
            return None
        if type(method) in _PLAIN:
            if weight.dtype != dtype:
                return None
            weight = self._copies.sparse(layer, weight) or weight
            return PlainCut(layer, method, Product(weight, dtype, bias))
        if not (found := _eight_bits(layer, weight)):
            return None
        kind, owner, weight, scale = found
        weight = self._copies.sparse(layer, weight) or weight
        fixed = _data(layer, "input_scale")
        fixed = None if fixed is None else fixed.view(-1)
        is_fast = kind is RowsCut and isinstance(owner, CutlassFP8ScaledMMLinearKernel)
        product = Product(weight, dtype, bias, scale, fixed, kind is RowsCut, is_fast)
        return kind(layer, owner, product)


def _eight_bits(layer: Any, weight: Tensor) -> tuple[type[Cut], Any, Tensor, Tensor] | None:
    """How to cut a layer with x and w in fp8 or int8, with its weight as [N, K] and its scale."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    kernel = getattr(holder, "fp8_linear", None) or getattr(holder, "kernel", None)
    scale = _data(layer, "weight_scale_inv")
    scale = _data(layer, "weight_scale") if scale is None else scale
    if find_dtype(weight.dtype) not in ("fp8", "int8") or kernel is None or scale is None:
        return None
    if any(_data(layer, name) is not None for name in ("azp_adj", "input_scale_ub")):
        return None
    n, k = sum(layer.logical_widths), getattr(layer, "input_size_per_partition", None)
    if block := getattr(layer, "weight_block_size", None):
        fits = [*block] == [BLOCK, BLOCK] and scale.shape == (
            -(-n // BLOCK),
            -(-weight.shape[1] // BLOCK),
        )
        kind: type[Cut] = BlocksCut if BlocksCut.fits(kernel) else Cut
    else:
        weight, kind = weight.T, RowsCut if RowsCut.fits(kernel) else Cut
        fits = scale.numel() in (1, n) and (kind is RowsCut or weight.dtype == torch.int8)
        scale = scale.view(-1, 1)
    fits = fits and weight.shape == (n, k or weight.shape[1]) and weight.is_contiguous()
    if not fits or scale.dtype != torch.float32:
        return None
    return kind, layer.quant_method if kind is Cut else kernel, weight, scale


def _data(layer: nn.Module, name: str) -> Any:
    """A parameter as a plain tensor: vLLM's own classes override torch's functions."""
    own = getattr(layer, name, None)
    return own.data if isinstance(own, Tensor) else None


def _form(product: Product) -> str:
    w = product.weight
    kind = w.low_bit.codes if hasattr(w, "low_bit") else str(find_dtype(w.dtype))
    pattern = getattr(w, "pattern", "dense")
    return f"{product.rows}x{product.columns} {kind}" + f" {pattern}" * (pattern != "dense")


def _rival(cut: Cut) -> tuple[object, ...]:
    """What tells one kind of layer from another beside its form, and names vLLM's kernel."""
    holder = getattr(cut.layer, "scheme", None) or cut.layer.quant_method
    parts = holder, cut.owner, getattr(holder, "kernel", None)
    own = cut.product
    forms = (getattr(t, "shape", None) for t in (own.bias, own.scale, own.input_scale))
    return *(type(part).__name__ for part in parts), getattr(own.weight, "packing", None), *forms


def _cases(cuts: Sequence[Cut], tokens: int) -> Iterator[Case]:
    first = cuts[0]
    x, scale = first.prepared(first.handle.new_empty(tokens, first.product.columns).normal_())
    racing = cuts[: _IN_A_RACE if tokens <= sizes.MOST_GRAPHED else 1]

    def each(product: Callable[[Cut], Tensor]) -> Tensor:
        return [*map(product, racing)][-1]

    ours = partial(each, lambda cut: cut.ours(x, scale))
    outline = partial(first.ours, x, scale)
    yield Case(partial(each, lambda cut: cut.theirs(x, scale, cut.bias)), ours, outline)


def _refuse_new_weights(*given: object, **named: object) -> NoReturn:
    raise RuntimeError(
        "tir-tuner serves packed copies of this model's weights, so they cannot be replaced;"
        " start vLLM again, or without TUNER_VLLM"
    )
