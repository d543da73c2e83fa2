"""Choose the scales of a matrix, and round it to the nearest low-bit codes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.weights.lowbit.format import LowBitFormat
from tuner.ops.weights.lowbit.packing import Fields, pack


def quantized(w: Tensor, format: LowBitFormat, span: int) -> Tensor:
    """The blocks for w. Each `span` columns, which are whole groups, share a scale."""
    (n, k), factor = w.shape, None
    data = w.new_empty(format.packed_shape(n, k), dtype=torch.int8)
    if format.codes == "nvfp4" and w.numel():  # which makes the largest scale the largest fp8
        factor = torch.stack(w.aminmax()).float().abs().max() / (LARGEST["fp4"] * LARGEST["fp8"])

    def rows_of(rows: slice) -> Fields:
        groups = pad(w[rows].float(), (0, -k % span)).unflatten(1, (-1, span))
        codes, scales, zeros, _ = _fitted(groups, format, factor)
        zeros = None if zeros is None else zeros.flatten(1)
        return Fields(codes.flatten(1)[:, :k], scales.flatten(1), zeros, factor)

    pack(data, format, span, rows_of)
    return data


def sample(w: Tensor, format: LowBitFormat, generator: torch.Generator) -> Tensor:
    """Test data like w. Neighbouring groups differ in size, so that a wrong scale would show."""
    (n, k), size = w.shape, format.group_size
    factors = w.new_empty((n, -(-k // size))).uniform_(0.4, 1.4, generator=generator)
    return quantized(w * factors.repeat_interleave(size, 1)[:, :k], format, size)


def _fitted(groups: Tensor, format: LowBitFormat, factor: Tensor | None) -> Fields:
    largest, dtype = groups.abs().amax(2, keepdim=True), DTYPES[format.dtype].torch
    low, high = -largest, largest
    if format.zero_points:
        low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    if format.codes == "mxfp4":  # the largest value lands in e2m1's top binade, from 4 to 8
        exponents = ((largest.view(torch.int32) >> 23) - 2).clamp(min=1)
        stored, scales = exponents.to(torch.uint8), (exponents << 23).view(torch.float32)
    elif factor is not None:
        fp8 = low_precision.encode((largest / LARGEST["fp4"] / factor).nan_to_num(0.0), "fp8")
        stored, scales = fp8.view(torch.uint8), (fp8.float() * factor).to(dtype)
    else:
        levels = 15 if format.codes == "int4" else 2 * LARGEST[format.codes]
        stored = scales = (high / levels - low / levels).to(dtype)
    divisors = torch.where(scales > 0, scales.float(), 1)
    if format.codes != "int4":
        codes = low_precision.encode(groups / divisors, format.element).view(torch.uint8)
        return Fields(low_precision.split_nibbles(codes) if format.bits == 4 else codes, stored)
    zeros = (-low / divisors).round().clamp(0, 15) if format.zero_points else low.new_tensor(8)
    codes = ((groups / divisors).round() + zeros).clamp(0, 15).to(torch.uint8)
    return Fields(codes, stored, zeros.to(torch.uint8) if format.zero_points else None)
