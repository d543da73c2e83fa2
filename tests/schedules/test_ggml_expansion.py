"""The arithmetic of Hopper's main loop for ggml's formats, run on a CPU."""

import pytest
import torch
import tvm
from tvm.script import tirx as T

from tuner.ops.gemm.options import spec_for
from tuner.ops.tir.parameters import parameter
from tuner.ops.weights.ggml import blocks
from tuner.ops.weights.ggml.formats import FORMATS, PANEL
from tuner.schedules.cuda.sm90.gemm.base import w_factor
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml_expansion import Row


def merged(bits, mask, others):
    return bits & mask ^ others


def permuted(low, high, selectors):
    eight = [word >> 8 * at & 0xFF for word in (low, high) for at in range(4)]
    return sum(eight[selectors >> 4 * at & 7] << 8 * at for at in range(4))


def expanding(format, by):
    """A function that gives one step's values of a panel, as [row, pair, eight columns, 2]."""

    def body():
        w = parameter("w", (format.words, PANEL), "int32")
        values = parameter("values", (PANEL, 4, format.step // 4), "fp32")
        with T.serial(PANEL) as row, T.serial(4) as place:

            def pairs(word):
                return w[word + place // 2, row] >> place % 2 * 16 & 0xFFFF

            own = Row(format, lambda at: w[at, row], pairs, place, merged, permuted, by)
            for first in range(0, format.step, 16):
                for at, value in enumerate(own.group(first, 16)):
                    T.buffer_store(values, value, [row, place, first // 4 + at])

    @T.prim_func(s_tir=True)
    def main():
        body()

    return tvm.compile(main, target="llvm")


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("x_dtype", ["bf16", "fp16"])
def test_each_threads_values_are_ggmls_to_the_last_bit(format, x_dtype):
    by = w_factor(spec_for(x_dtype, settings=(("w_dtype", format.name),)))
    w = torch.empty(format.packed_shape(PANEL, format.step), dtype=torch.int32)
    blocks.draw(format, w, PANEL, format.step, torch.Generator().manual_seed(0))
    values = torch.empty(PANEL, 4, format.step // 4)
    expanding(format, by)(w[0, 0], values)
    ((_, expected),) = blocks.decoded(format, w, PANEL, format.step)
    assert torch.equal(values.unflatten(2, (-1, 2)).transpose(1, 2).flatten(1) / by, expected)
