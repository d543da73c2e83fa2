"""A quantised weight as users hold it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tuner.ops.core.arguments import check_float
from tuner.ops.weights.ggml import blocks as quant_blocks
from tuner.ops.weights.ggml.fitting import fit
from tuner.ops.weights.ggml.formats import FORMATS, PANEL, Format, parse_format
from tuner.ops.weights.saved import SavedWeight, check_matrix
from tuner.ops.weights.sparse.patterns import DENSE


class QuantWeight(SavedWeight):
    """A weight [N, K] in one of ggml's formats, which `tuner.quant_gemv` and `tuner.gemm` take.

    In memory its words are reordered into panels, and it is saved as ggml's own bytes.
    """

    kind, version, pattern, dtype = "quantised", 1, DENSE, torch.float32

    def __init__(self, data: Tensor, n: int, k: int, w_dtype: str) -> None:
        self.data, self.shape, self.w_dtype = data, torch.Size((n, k)), w_dtype
        self._set_format(n, k, w_dtype)

    @classmethod
    def from_bytes(cls, raw: Any, w_dtype: object, shape: Sequence[int]) -> Self:
        """Copy ggml's blocks, row after row, from bytes, a tensor or an array."""
        format, data = FORMATS[parse_format("w_dtype", w_dtype)], _as_bytes(raw)
        try:
            n, k = torch.Size(shape)
        except (TypeError, ValueError):
            n = k = -1
        if min(n, k) < 0:
            raise ValueError(f"shape is {shape!r}; it must be (N, K)")
        if flaw := format.flaw(k):
            raise ValueError(flaw)
        if data.numel() != (needed := n * k // format.size * format.nbytes):
            raise ValueError(
                f"raw has {data.numel():,} bytes; a {format.name} weight [{n}, {k}] has {needed:,}"
            )
        blocks = data.reshape(n, k // format.size, format.nbytes)
        return cls(_packed(format, n, k, data.device, blocks.__getitem__), n, k, format.name)

    def to_bytes(self) -> Tensor:
        """ggml's blocks, as uint8 [N, bytes in a row] on the weight's device."""
        (n, k), format = self.shape, FORMATS[self.w_dtype]
        raw = self.data.new_empty((n, k // format.size, format.nbytes), dtype=torch.uint8)
        for rows in quant_blocks.chunks(n, k):
            raw[rows] = quant_blocks.from_panels(format, self.data, rows, k)
        return raw.flatten(1)

    def rows(self, ids: Tensor) -> Tensor:
        """The values of some rows in fp32, [*ids.shape, K]."""
        (n, k), format = self.shape, FORMATS[self.w_dtype]
        # The last panel's padding is no row, and no id counts from the end.
        panels = torch.where((ids >= 0) & (ids < n), ids // PANEL, len(self.data)).flatten()
        words = self.data[panels, :, :, ids.flatten() % PANEL]
        return quant_blocks.decode(format, quant_blocks.from_words(format, words, k)).view(
            *ids.shape, k
        )

    def _saved(self) -> tuple[list[int], Tensor]:
        return [*self.shape, list(FORMATS).index(self.w_dtype)], self.to_bytes()

    @classmethod
    def _loaded(cls, numbers: list[int], data: Tensor, name: str) -> Self | None:
        if len(numbers) != 3 or numbers[2] >= len(FORMATS):
            return None
        return cls.from_bytes(data, list(FORMATS)[numbers[2]], numbers[:2])

    def __repr__(self) -> str:
        return f"<QuantWeight {list(self.shape)} {self.w_dtype} on {self.device}>"


def quantize(w: Tensor, w_dtype: object) -> QuantWeight:
    """Pack w [N, K] in one of ggml's formats, such as "q4_k". w is not changed."""
    check_matrix(w)
    check_float("w", w)
    (n, k), format = w.shape, FORMATS[parse_format("w_dtype", w_dtype)]
    if flaw := format.flaw(k):
        raise ValueError(flaw)

    def blocks(rows: slice) -> Tensor:
        values = w.detach()[rows].float().reshape(-1, format.size)
        fields, stored = fit(format, values), quant_blocks.float_type(format)
        checked = values, *(t.to(stored) for t in (fields.d, fields.dmin) if t is not None)
        sound = torch.stack([t.isfinite().all(1) for t in checked]).all(0)
        if format.scales:  # the squares of such values would overflow in the fit
            sound &= values.abs().amax(1) < 2**40
        if not sound.all():
            row, column = divmod(int(sound.byte().argmin()) * format.size, k)
            raise ValueError(
                f"w has a value that is not finite, or too large for {format.name}, in row"
                f" {rows.start + row} among columns {column} to {column + format.size - 1}"
            )
        return quant_blocks.encode(format, fields).view(-1, k // format.size, format.nbytes)

    return QuantWeight(_packed(format, n, k, w.device, blocks), n, k, format.name)


def _packed(
    format: Format, n: int, k: int, device: torch.device, blocks: Callable[[slice], Tensor]
) -> Tensor:
    data = torch.empty(format.packed_shape(n, k), dtype=torch.int32, device=device)
    for rows in quant_blocks.chunks(n if k else 0, k):
        panels = quant_blocks.to_panels(format, blocks(rows))
        data[rows.start // PANEL :][: len(panels)] = panels
    return data


def _as_bytes(raw: Any) -> Tensor:
    if not isinstance(raw, Tensor):
        import numpy

        if isinstance(raw, bytes | bytearray | memoryview):
            raw = numpy.frombuffer(raw, numpy.uint8)
        if not isinstance(raw, numpy.ndarray):
            raise TypeError(f"raw must be bytes, a tensor or an array, not {type(raw).__name__}")
        with warnings.catch_warnings():  # that it may be read-only
            warnings.simplefilter("ignore", UserWarning)
            raw = torch.from_numpy(numpy.ascontiguousarray(raw))
    if raw.dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"raw has dtype {raw.dtype}; it must be uint8")
    result: Tensor = raw.view(torch.uint8)
    return result
