"""A layer's quantised or sparse tensors, and what each maker's names and packing mean."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tuner.checkpoints.schemes import Scheme
from tuner.nn import Weight
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import split_nibbles
from tuner.ops.gemm.options import BLOCK
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.lowbit.format import LowBitFormat, stored_group
from tuner.ops.weights.lowbit.packing import Fields
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.ops.weights.sparse.weight import sparsify

Parts = Mapping[str, Tensor]  # a layer's tensors, by their last names
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WHOLE = (torch.int32, torch.int64)
_FP8 = DTYPES["fp8"].torch
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that has each of eight rows


class Part(NamedTuple):
    """A tensor that a layer needs. Sizes of 1 may come and go."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...] = _FLOATS


class Packed(NamedTuple):
    """What a `tuner.nn.Linear` is made of, or one weight of experts."""

    weight: Weight | ExpertsWeight
    scale: Tensor | None = None
    input_scale: Tensor | None = None


@dataclass
class Layout(ABC):
    """`given` is read only for its names, shapes and types, and for any shape that it states."""

    scheme: Scheme
    given: Parts

    @property
    @abstractmethod
    def main(self) -> str:
        """The tensor that has the codes."""

    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """N and K."""

    @abstractmethod
    def parts(self) -> Iterator[Part]: ...

    @abstractmethod
    def packed(self, parts: Parts, dtype: str) -> Packed:
        """Convert the tensors, which have the shapes of `parts()`, for a model in `dtype`."""

    def _groups(self) -> int:
        return self.scheme.groups(self.shape()[1])

    def _low_bit(self, fields: Fields, dtype: str, groups: Tensor | None = None) -> Packed:
        scheme, scales = self.scheme, fields.scales
        format = LowBitFormat(
            str(scheme.codes), dtype, stored_group(scheme.span), fields.zeros is not None
        )
        if format.scale_bytes == 2:
            scales = _finite(scales.to(DTYPES[dtype].torch))
        elif (scales >= (0x7F if format.codes == "nvfp4" else 0xFF)).any():
            raise ValueError("it has a scale that is negative or no number")
        fields = fields._replace(scales=scales)
        return Packed(LowBitWeight.from_fields(fields, format, scheme.span, groups))


def _finite(scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise ValueError(f"it has a scale that is not finite in {scales.dtype}")
    return scales


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each of the numbers along the last axis, whose first is a word's lowest."""
    stored = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return split_nibbles(stored) if bits == 4 else stored


class Awq(Layout):
    """A word has eight rows of a column."""

    main = "qweight"

    def shape(self) -> tuple[int, int]:
        k, words = self.given[self.main].shape
        return 8 * words, k

    def parts(self) -> Iterator[Part]:
        n, k = self.shape()
        yield Part("qweight", (k, n // 8), (torch.int32,))
        yield Part("qzeros", (self._groups(), n // 8), (torch.int32,))
        yield Part("scales", (self._groups(), n))

    def packed(self, parts: Parts, dtype: str) -> Packed:
        codes, zeros = (
            _unpacked(parts[name], 4).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1).T
            for name in ("qweight", "qzeros")
        )
        return self._low_bit(Fields(codes, parts["scales"].T, zeros), dtype)


class Gptq(Layout):
    """A word has some columns of a row, or the zero points of some rows."""

    main = "qweight"

    @property
    def _per_word(self) -> int:
        return 8 if self.scheme.codes == "int4" else 4

    def shape(self) -> tuple[int, int]:
        words, n = self.given[self.main].shape
        return n, words * self._per_word

    def parts(self) -> Iterator[Part]:
        n, k = self.shape()
        yield Part("qweight", (k // self._per_word, n), (torch.int32,))
        yield Part("qzeros", (self._groups(), math.ceil(n / self._per_word)), (torch.int32,))
        yield Part("scales", (self._groups(), n))
        if "g_idx" in self.given:
            yield Part("g_idx", (k,), _WHOLE)

    def packed(self, parts: Parts, dtype: str) -> Packed:
        bits, words = 32 // self._per_word, parts["qzeros"]
        if self.scheme.layout == "gptq":  # whose first version stores each zero point less one
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        codes = _unpacked(parts["qweight"].T, bits)
        zeros = _unpacked(words, bits).T[: len(codes)]
        is_symmetric = not self.scheme.zero_points and bool((zeros == 1 << bits - 1).all())
        codes = codes if bits == 4 else codes.bitwise_xor_(0x80)
        fields = Fields(codes, parts["scales"].T, None if is_symmetric else zeros)
        return self._low_bit(fields, dtype, parts.get("g_idx"))


class Fp4(Layout):
    """A byte has two columns. compressed-tensors divides by its factor, and ModelOpt multiplies."""

    @property
    def main(self) -> str:
        return "weight" if self.scheme.layout == "modelopt" else "weight_packed"

    @property
    def _factor(self) -> str:
        return "weight_scale_2" if self.scheme.layout == "modelopt" else "weight_global_scale"

    def shape(self) -> tuple[int, int]:
        n, pairs = self.given[self.main].shape
        return n, 2 * pairs

    def parts(self) -> Iterator[Part]:
        (n, k), is_nv = self.shape(), self.scheme.codes == "nvfp4"
        yield Part(self.main, (n, k // 2), (torch.uint8,))
        kinds = (_FP8,) if is_nv else (torch.uint8, torch.float8_e8m0fnu)
        yield Part("weight_scale", (n, self._groups()), kinds)
        if is_nv:
            yield Part(self._factor, (1,))

    def packed(self, parts: Parts, dtype: str) -> Packed:
        if (factor := parts.get(self._factor)) is not None:
            factor = _finite(factor.float() ** (1 if self.scheme.layout == "modelopt" else -1))
        scales = parts["weight_scale"].view(torch.uint8)
        return self._low_bit(Fields(split_nibbles(parts[self.main]), scales, None, factor), dtype)


class Scaled(Layout):
    """A matrix of codes or floats, perhaps in words or behind a bitmask, and any scales."""

    @property
    def main(self) -> str:
        if "compressed" in self.given or "bitmask" in self.given:
            return "compressed"
        is_packed = any(name in self.given for name in ("weight_packed", "weight_shape"))
        return "weight_packed" if is_packed and self.scheme.codes else "weight"

    @property
    def _scale(self) -> str:
        return "weight_scale_inv" if "weight_scale_inv" in self.given else "weight_scale"

    @property
    def _bits(self) -> int:
        return 4 if self.scheme.codes == "int4" else 8

    def shape(self) -> tuple[int, int]:
        n, columns = self.given[self.main].shape
        if self.main != "weight_packed":
            return n, columns * (2 if self.main == "compressed" else 1)
        per_word, stated = 32 // self._bits, self.given.get("weight_shape")
        k = int(stated.flatten()[-1]) if stated is not None and stated.numel() == 2 else 0
        return n, k if math.ceil(k / per_word) == columns else columns * per_word

    def parts(self) -> Iterator[Part]:
        (n, k), scheme, main = self.shape(), self.scheme, self.main
        kind = scheme.codes or scheme.dtype
        kinds = _FLOATS if not kind else (_FP8,) if kind == "fp8" else (torch.int8,)
        is_packed = main == "weight_packed"
        yield Part(main, tuple(self.given[main].shape), (torch.int32,) if is_packed else kinds)
        if main == "compressed":
            yield Part("bitmask", (n, math.ceil(k / 8)), (torch.uint8,))
        if not kind:
            return
        scales = scheme.scale_shape(n, k)
        yield Part(self._scale, scales, (*_FLOATS, torch.float8_e8m0fnu))
        if scheme.zero_points:
            if (zeros := self.given.get("weight_zero_point")) is not None and zeros.itemsize == 4:
                yield Part("weight_zero_point", (math.ceil(n / 8), scales[1]), (torch.int32,))
            else:
                yield Part("weight_zero_point", scales, (torch.int8,))
        if "weight_g_idx" in self.given:
            yield Part("weight_g_idx", (k,), _WHOLE)
        if scheme.static:
            yield Part("input_scale", (1,))

    def packed(self, parts: Parts, dtype: str) -> Packed:
        k, scheme, w = self.shape()[1], self.scheme, parts[self.main]
        if self.main == "compressed":
            w = expanded(w, parts["bitmask"], k)
        if scheme.codes:
            return self._weight_only(w, parts, dtype)
        scale, input_scale = (
            _finite(parts[name].float()) if name in parts else None
            for name in (self._scale, "input_scale")
        )
        if input_scale is not None and input_scale <= 0:
            raise ValueError(f"its input_scale is {float(input_scale)}, and must be above zero")
        w = w if scheme.dtype else w.to(DTYPES[dtype].torch)
        if scheme.sparsity != DENSE:
            with suppress(ValueError):  # a config's targets may cover a layer that was not pruned
                return Packed(sparsify(w, scheme.sparsity), scale, input_scale)
        return Packed(w, scale, input_scale)

    def _weight_only(self, w: Tensor, parts: Parts, dtype: str) -> Packed:
        """Words hold unsigned numbers, and bytes signed ones. Only our int4 codes are unsigned."""
        (n, k), bits = self.shape(), self._bits

        def as_codes(stored: Tensor) -> Tensor:
            if stored.dtype == torch.int32:
                return _unpacked(stored, bits).bitwise_xor_(0x80 * (bits == 8))
            return stored.view(torch.uint8) + 8 * (bits == 4) & (1 << bits) - 1

        scales, zeros = parts[self._scale].float(), parts.get("weight_zero_point")
        rows = BLOCK if self.scheme.w_scale == "block" else n // len(scales)
        if zeros is not None:
            zeros = as_codes(zeros.T).T
            zeros = zeros.expand(n, -1) if len(zeros) == 1 else zeros[:n]
        fields = Fields(as_codes(w)[:, :k], scales.repeat_interleave(rows, 0)[:n], zeros)
        return self._low_bit(fields, dtype, parts.get("weight_g_idx"))


def expanded(values: Tensor, bitmask: Tensor, k: int) -> Tensor:
    """Put each row's values where its mask has a bit set, the lowest bit first."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=bitmask.device)
    mask = (bitmask[:, :, None] & bits).flatten(1)[:, :k].bool()
    if (wrong := mask.sum(1) != values.shape[1]).any():
        raise ValueError(f"row {wrong.byte().argmax()} of its bitmask does not keep half of it")
    whole = values.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[values.itemsize])
    dense: Tensor = whole.new_zeros(mask.shape).masked_scatter_(mask, whole)
    return dense.view(values.dtype)


def layout_of(scheme: Scheme, given: Parts) -> Layout:
    if scheme.codes in ("mxfp4", "nvfp4"):
        return Fp4(scheme, given)
    if scheme.layout in ("gptq", "gptq_v2"):
        return Gptq(scheme, given)
    return Awq(scheme, given) if scheme.layout == "awq" else Scaled(scheme, given)
