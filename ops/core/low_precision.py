"""The values that fp8, int8 and fp4 codes stand for, in torch.

fp4 is e2m1, two to a byte along the last dimension, low nibble first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tuner.ops.core.dtypes import DTYPES, find_dtype

if TYPE_CHECKING:
    import torch
    from torch import Tensor

LARGEST = {"fp8": 448.0, "int8": 127.0, "fp4": 6.0}


def split_nibbles(pairs: Tensor) -> Tensor:
    import torch

    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a tensor of any type; every floating-point `dtype` holds a code exactly."""
    import torch

    if codes.dtype != DTYPES["fp4"].torch:
        return codes.to(dtype)
    nibbles = split_nibbles(codes.view(torch.uint8))
    # Moved to the sign and the low exponent bits of an fp8, they read as 2^-6 of their value.
    as_fp8 = ((nibbles & 8) << 4 | (nibbles & 7) << 2).view(DTYPES["fp8"].torch)
    return as_fp8.to(dtype) * 64


def encode(values: Tensor, dtype: str) -> Tensor:
    """The nearest codes to fp32 values, ties to even, saturating. NaN becomes 0, except in fp8."""
    import torch

    largest = LARGEST[dtype]
    if dtype == "fp8":
        return values.clamp(-largest, largest).to(DTYPES[dtype].torch)
    values = values.nan_to_num(0.0)
    if dtype == "int8":
        return values.round().clamp(-largest - 1, largest).to(torch.int8)
    size = values.abs().clamp(max=largest)
    # The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2.
    above_two = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    nibbles = torch.where(size < 2, (size * 2).round(), above_two).to(torch.uint8)
    nibbles |= (values < 0).to(torch.uint8) << 3
    return join_nibbles(nibbles).view(DTYPES[dtype].torch)


def draw(matrix: Tensor, deviation: float, generator: torch.Generator) -> None:
    """Fill a matrix of any type with the nearest values to normally distributed ones."""
    import torch

    dtype = DTYPES[str(find_dtype(matrix.dtype))]
    if dtype.name not in LARGEST:
        matrix.normal_(std=deviation, generator=generator)
        return
    values = torch.empty(len(matrix), matrix.shape[1] * dtype.per_element, device=matrix.device)
    codes = encode(values.normal_(std=deviation, generator=generator), dtype.name)
    matrix.view(torch.uint8).copy_(codes.view(torch.uint8))
