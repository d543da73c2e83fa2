"""Turn a model's linear layers and experts into ones with quantised or packed weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from tuner.nn import Linear
from tuner.ops import OPERATORS
from tuner.ops.core.dtypes import LOW_PRECISION, find_dtype
from tuner.ops.core.torch_internals import FakeTensor
from tuner.ops.moe.options import SCALED_DTYPES
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.ops.quantize_rows.reference import quantized_rows
from tuner.ops.weights.ggml.formats import FORMATS, find_format
from tuner.ops.weights.lowbit.format import BLOCK_ROWS, ONLY_WEIGHTS, find_codes
from tuner.ops.weights.prepacked.weight import prepack
from tuner.ops.weights.quantizing import quantize, sparsify
from tuner.ops.weights.saved import check_matrix
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, parse_sparsity
from tuner.patching.forwards import tuned_forward_of
from tuner.patching.stock_experts import StockExperts
from tuner.patching.uses import read_children

_WEIGHT_ONLY = (*ONLY_WEIGHTS, *FORMATS)
_FIRST_ROWS = 4  # which are enough to show that a dense weight has no pattern


@dataclass(frozen=True)
class Conversion:
    dtype: str | None  # of the codes, or a weight-only format
    pattern: str
    prune: bool
    prepack: bool

    @classmethod
    def of(cls, quantize: object, sparsity: object, prune: bool, prepack: bool) -> Self | None:
        """Read `patch`'s arguments. None leaves the weights as they are."""
        dtype = find_format(quantize) or find_codes(quantize) or find_dtype(quantize)
        pattern = parse_sparsity(sparsity)
        for name, value in (("prune", prune), ("prepack", prepack)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if quantize is not None and dtype not in (known := (*LOW_PRECISION, *_WEIGHT_ONLY)):
            raise ValueError(f"quantize is {quantize!r}; it must be one of {', '.join(known)}")
        forms = {f"quantize={quantize!r}": dtype in _WEIGHT_ONLY, "prepack=True": prepack}
        forms[f"sparsity={sparsity!r}"] = pattern != DENSE
        if len(asked := [*filter(forms.get, forms)]) > 1:
            raise ValueError(
                f"{' and '.join(asked)} exclude each other, so choose one;"
                f" only quantize={', '.join(LOW_PRECISION)} go with the other arguments"
            )
        if prune and pattern == DENSE:
            raise ValueError("prune=True needs a sparsity, such as '2:4'")
        return cls(dtype, pattern, prune, prepack) if dtype or pattern != DENSE or prepack else None

    def __str__(self) -> str:
        words = self.dtype, self.pattern != DENSE and self.pattern, self.prepack and "prepacked"
        return " ".join(word for word in words if word)

    def prepared(self, name: str, layer: Any) -> Callable[[], None]:
        """Pack the weights of a linear layer or of experts now. Return what makes it hold them."""
        try:
            with torch.inference_mode(False):  # so that weights can be loaded into it later
                if isinstance(layer, StockExperts):
                    return layer.prepared(*map(self._packed, layer.weights))
                weight, scale = self._packed(layer.weight.detach())
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name or 'the model'} cannot be converted: {error}") from None
        new = Linear(weight, layer.bias, scale=scale)
        return lambda: become(layer, new)

    def obstacle_to(self, experts: StockExperts) -> str | None:
        is_known = self.dtype in (None, *SCALED_DTYPES, *ONLY_WEIGHTS)
        if self.prepack or not is_known or self.pattern not in (DENSE, "2:4"):
            return f"no kernel for experts takes {self} weights"
        is_packed, inner = self.dtype in ONLY_WEIGHTS or self.pattern != DENSE, experts.weights[1]
        if is_packed and inner.shape[2] % BLOCK_ROWS:
            return f"its inner size, {inner.shape[2]}, is no multiple of {BLOCK_ROWS}"
        return None

    def _packed(self, w: Tensor) -> tuple[Any, Tensor | None]:
        check_matrix(w[0] if w.dim() == 3 else w)
        if self.dtype in ONLY_WEIGHTS and w.dtype == torch.float32:
            raise TypeError(f"no fp32 kernel takes {self.dtype} weights; cast the model to bf16")
        if self.dtype in _WEIGHT_ONLY:
            return quantize(w, self.dtype), None
        scale = None
        if self.dtype and w.dim() == 3:  # one at a time, since each is worked on in fp32
            w, scale = map(torch.stack, zip(*map(self._codes, w), strict=True))
        elif self.dtype:
            w, scale = self._codes(w)
        if self.pattern != DENSE:
            if w.dtype == torch.float32:
                raise TypeError(
                    "no fp32 kernel is sparse; cast the model to bf16, or give quantize="
                )
            return sparsify(w, self.pattern, self.prune), scale
        return prepack(w) if self.prepack else w, scale

    def _codes(self, w: Tensor) -> tuple[Tensor, ...]:
        """On torch, since this one call is not worth tuning or counting as a miss."""
        if not w.isfinite().all():
            raise ValueError("its weight has a value that is not finite")
        workload = (
            OPERATORS["quantize_rows"].describe([w, None], {"out_dtype": self.dtype}).workload
        )
        return quantized_rows(w, QuantizeSpec.of(workload), None)


def become(module: nn.Module, new: nn.Module) -> None:
    """It stays the same object, so its hooks and all that refers to it still hold."""
    if forward := tuned_forward_of(module):
        forward.remove()
    own = vars(module)
    for store in ("_parameters", "_buffers"):
        kept = {name: tensor for name, tensor in own[store].items() if name != "weight"}
        own[store] = vars(new)[store] | kept
    own.update({name: value for name, value in vars(new).items() if name in ("weight", "dtype")})
    module.__class__ = type(new)


def obstacles(modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str | None]]:
    """Each linear layer's name, with any reason why its weight must stay as it is."""
    holders = Counter(id(w) for own in modules.values() for w in own.parameters(recurse=False))
    read = {id(child) for parent in modules.values() for child in read_children(parent)}
    for name, module in modules.items():
        if not isinstance(module, nn.Linear):
            continue
        weight, own = module._parameters.get("weight"), vars(module)
        is_wrapped = own.get("forward") is not tuned_forward_of(module)
        is_plain = type(module) is nn.Linear and type(weight) in (nn.Parameter, FakeTensor)
        if not is_plain or is_wrapped:
            yield name, "it is no plain nn.Linear"
        elif holders[id(weight)] > 1:
            yield name, "another module shares its weight"
        else:
            yield name, "its parent reads its weight" if id(module) in read else None


def pattern_in(module: nn.Module) -> str | None:
    """The sparsest pattern that a linear layer's weight has."""
    w = module._parameters.get("weight") if isinstance(module, nn.Linear) else None
    if type(w) is not nn.Parameter or w.is_meta or w.dim() != 2:
        return None
    return pattern_of(w)


def pattern_of(w: Tensor) -> str | None:
    first = w[:_FIRST_ROWS].cpu()  # so that a dense weight waits for its GPU only once
    for name, pattern in PATTERNS.items():
        length = pattern.length
        if 0 < length <= w.shape[1] and all(_fits(rows, length) for rows in (first, w)):
            return name if (w != 0).any() else None
    return None


def _fits(w: Tensor, length: int) -> bool:
    used = nn.functional.pad(w != 0, (0, -w.shape[1] % length))
    return bool(used.view(len(w), used.shape[1] // length, length).sum(2).le(length - 2).all())
