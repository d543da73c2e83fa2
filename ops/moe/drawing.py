"""Test data for experts. A trial's routing is partly even and partly skewed, as a model's is."""

import torch
from torch import Generator, Tensor

from tuner.ops.core import low_precision
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import ExpertsSpec
from tuner.ops.weights.lowbit.fitting import sample
from tuner.ops.weights.sparse import format as sparse_format
from tuner.ops.weights.sparse.patterns import PATTERNS

_DRAWN = 5  # packed matrices; each other expert has the blocks of one of them, in another order
_CODE_SPREAD = 32.0
_X_UNITS = {"fp8": 2.0**-7, "int8": 2.0**-5}  # which make the largest code nearly 4


def draw_x(x: Tensor, spec: ExpertsSpec, generator: Generator) -> None:
    """Beside scaled codes, x is codes times powers of two, so quantising it loses nothing."""
    x.normal_(generator=generator)
    if spec.scaled:
        (rows, k), unit = x.shape, _X_UNITS[spec.w_dtype]
        largest, span = low_precision.LARGEST[spec.w_dtype], BLOCK if spec.w_scale == "block" else k
        codes = low_precision.encode(x.float() / unit, spec.w_dtype).float().clamp(min=-largest)
        codes[:, ::span] = codes.new_tensor(largest).copysign(codes[:, ::span])
        shifts = codes.new_empty((rows, -(-k // span))).random_(2, generator=generator)
        x.copy_(codes * (unit / 2**shifts).repeat_interleave(span, 1)[:, :k])


def draw_weights(
    w: Tensor, scale: Tensor | None, shape: tuple[int, int], spec: ExpertsSpec, generator: Generator
) -> None:
    """Sums get about unit variance. A billion draws would take long, so experts overlap."""
    size, deviation = shape[0] * shape[1], shape[1] ** -0.5
    if scale is not None:
        mean, deviation = deviation / _CODE_SPREAD, _CODE_SPREAD
        scale.uniform_(0.5 * mean, 1.5 * mean, generator=generator)

    def drawn(*sizes: int) -> Tensor:
        values = w.new_empty(sizes, dtype=DTYPES[spec.w_dtype].torch)
        low_precision.draw(values, deviation, generator)
        return values

    if not spec.packed:
        w.view(len(w), size).copy_(drawn(1, size + len(w)).as_strided((len(w), size), (1, 1)))
        return
    for expert in range(len(w)):
        if expert >= _DRAWN:
            w[expert] = w[expert - _DRAWN].roll(1, 0)
        elif spec.low_bit:
            w[expert] = sample(drawn(*shape), spec.low_bit, generator)
        else:
            w[expert] = sparse_format.pack(drawn(*shape), spec.w_dtype, PATTERNS["2:4"], True)


def draw_ids(ids: Tensor, experts: int, generator: Generator) -> None:
    """Every other token prefers some experts, by Zipf's law. A few have what no router gives."""
    tokens, k = ids.shape
    ranks = torch.randperm(experts, generator=generator, device=ids.device) + 1
    chances = torch.ones((tokens, experts), device=ids.device)
    chances[1::2] /= ranks
    ids.copy_(chances.multinomial(k, k > experts, generator=generator))
    ids[2::64, 0], ids[3::64, -1], ids[4::64, 0] = -1, experts, ids[4::64, -1].clone()


def draw_offsets(offsets: Tensor, rows: int, generator: Generator) -> None:
    """From 8 rows on, the last one is in no group."""
    ids = offsets.new_empty((rows - (rows >= 8), 1))
    draw_ids(ids, len(offsets), generator)
    counts = ids.flatten().clamp(0, len(offsets) - 1).bincount(minlength=len(offsets))
    offsets.copy_(counts.cumsum(0))
