"""A low-bit weight as users hold it."""

from dataclasses import astuple, replace
from typing import Any, Self

import torch
from torch import Tensor

from tuner.ops.core.dtypes import DTYPES, find_dtype
from tuner.ops.weights.lowbit import packing
from tuner.ops.weights.lowbit.fitting import quantized
from tuner.ops.weights.lowbit.format import (
    BLOCK_COLUMNS,
    CODE_BITS,
    FP4_GROUPS,
    GROUP_SIZES,
    X_DTYPES,
    LowBitFormat,
    stored_group,
)
from tuner.ops.weights.lowbit.packing import Fields
from tuner.ops.weights.saved import SavedWeight, check_matrix, in_place
from tuner.ops.weights.sparse.patterns import DENSE

DEFAULT_GROUPS = {"int4": 128, **FP4_GROUPS}  # the others have a scale for each row


class LowBitWeight(SavedWeight):
    """A weight [N, K] of 4 or 8 bits, which `tuner.gemm` takes with an x of 16 bits.

    `tuner.quantize` makes one. Where a group's columns are not neighbours, the blocks have them
    sorted by group, and one more row of blocks starts with each one's own place, in int32.
    """

    kind, version, pattern = "low-bit", 1, DENSE

    def __init__(
        self, data: Tensor, n: int, k: int, low_bit: LowBitFormat, reordered: bool = False
    ) -> None:
        self.data, self.shape, self.low_bit = data, torch.Size((n, k)), low_bit
        self.dtype = DTYPES[low_bit.dtype].torch
        self.order = data[-1].flatten()[: 4 * k].view(torch.int32) if reordered else None
        if reordered:
            self.in_order = LowBitWeight(data[:-1], n, k, low_bit)
        self._set_format(n, k, *astuple(low_bit), reordered)

    @classmethod
    def from_fields(
        cls, fields: Fields, format: LowBitFormat, span: int, groups: Tensor | None = None
    ) -> Self:
        """Pack codes as they are. `groups` has each column's group, if that is not its place's."""
        (n, k), order = fields.codes.shape, None
        span = max(k, 1) if span == -1 else span
        if groups is not None and not torch.equal(groups.long(), _usual(groups) // span):
            ordered, order = groups.long().sort(stable=True)
            if not torch.equal(ordered, _usual(groups) // span):
                raise ValueError(f"its groups do not each have {span} columns")

        def rows_of(rows: slice) -> Fields:
            codes, zeros = fields.codes[rows], fields.zeros
            codes = codes if order is None else codes[:, order]
            zeros = None if zeros is None else zeros[rows]
            return Fields(codes, fields.scales[rows], zeros, fields.factor)

        blocks, *rest = format.packed_shape(n, k)
        with torch.inference_mode(False):  # so that weights can be loaded into it later
            data = fields.codes.new_zeros((blocks + (order is not None), *rest), dtype=torch.int8)
            packing.pack(data[:blocks], format, span, rows_of)
            made = cls(data, n, k, format, order is not None)
            if made.order is not None and order is not None:
                made.order.copy_(order)
        return made

    @classmethod
    def _of(cls, data: Tensor, *format: Any) -> Self:
        n, k, codes, dtype, size, zero_points, reordered = format
        low_bit = LowBitFormat(codes, dtype, int(size), zero_points == "True")
        return cls(data, n, k, low_bit, reordered == "True")

    def _holding(self, data: Tensor) -> Self:
        return self.around(data, self.packing)

    def gathered(self, x: Tensor) -> Tensor:
        """x with its columns as `in_order` has them. One that does not fit is left as it is."""
        fits = isinstance(x, Tensor) and (x.shape[-1:], x.device) == (self.shape[1:], self.device)
        return x.index_select(-1, self.order) if fits and self.order is not None else x

    def to_dense(self) -> Tensor:
        """The values that a product multiplies x by."""
        if self.order is not None:
            return self.in_order.to_dense()[:, self.order.argsort()]
        return packing.decoded(self.data, self.shape[0], self.shape[1], self.low_bit)

    def cast(self, dtype: torch.dtype) -> Self | None:
        """The same codes for an x of another type, if the format takes that."""
        format, name, (n, k) = self.low_bit, str(find_dtype(dtype)), self.shape
        if name not in X_DTYPES or format.codes == "mxfp4":
            return None
        data, reordered = self.data.clone(), self.order is not None
        if format.scale_bytes == 2:
            scales = data[: len(data) - reordered, :, format.scales_at : format.zeros_at]
            scales.copy_(scales.view(self.dtype).to(dtype).view(torch.int8))
        return type(self)(data, n, k, replace(format, dtype=name), reordered)

    def _saved(self) -> tuple[list[int], Tensor]:
        codes, dtype, size, zero_points = astuple(self.low_bit)
        kinds = [*CODE_BITS].index(codes), X_DTYPES.index(dtype)
        return [*self.shape, *kinds, size, zero_points, self.order is not None], self.shared()

    @classmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        try:
            n, k, codes, dtype, size, zero_points, reordered = numbers
            format = LowBitFormat([*CODE_BITS][codes], X_DTYPES[dtype], size, bool(zero_points))
        except (IndexError, ValueError):
            return None
        if size not in GROUP_SIZES or max(zero_points, reordered) > 1:
            return None
        blocks, *rest = format.packed_shape(n, k)
        if (data.dtype, data.shape) != (torch.int8, shape := (blocks + reordered, *rest)):
            raise ValueError(
                f"{name} is {data.dtype} {list(data.shape)}; a weight [{n}, {k}] in {format.codes}"
                f" needs torch.int8 {list(shape)}"
            )
        made = cls(in_place(data), n, k, format, bool(reordered))
        if made.order is not None and (made.order.sort().values != _usual(made.order)).any():
            raise ValueError(f"{name} is damaged: its order does not name each column once")
        return made

    def __repr__(self) -> str:
        codes, dtype, _, zero_points = astuple(self.low_bit)
        about = " with zero points" * zero_points + ", reordered," * (self.order is not None)
        return f"<LowBitWeight {list(self.shape)} {codes}{about} for {dtype} on {self.device}>"


def _usual(columns: Tensor) -> Tensor:
    return torch.arange(len(columns), device=columns.device)


def quantize(w: Tensor, codes: str, group_size: int | None, symmetric: bool) -> LowBitWeight:
    check_matrix(w)
    if (dtype := find_dtype(w.dtype)) is None or dtype not in X_DTYPES:
        raise TypeError(f"w has dtype {w.dtype}; cast it to x's type, {' or '.join(X_DTYPES)}")
    (n, k), span = w.shape, DEFAULT_GROUPS.get(codes, -1) if group_size is None else group_size
    if type(span) is not int:
        raise TypeError(f"group_size must be a whole number, not {group_size!r}")
    format = LowBitFormat(codes, dtype, stored_group(span), not symmetric)
    if span != FP4_GROUPS.get(codes, span):
        raise ValueError(f"{codes} has groups of {FP4_GROUPS[codes]}, not {span}")
    row = max(k + -k % BLOCK_COLUMNS, BLOCK_COLUMNS)
    if not (is_finite := w.isfinite().all(1)).all():
        raise ValueError(f"w has a value that is not finite, in row {is_finite.byte().argmin()}")
    with torch.inference_mode(False):  # so that weights can be loaded into it later
        data = quantized(w.detach(), format, row if span == -1 else min(span, row))
    return LowBitWeight(data, n, k, format)
