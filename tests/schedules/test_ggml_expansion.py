"""The arithmetic of Hopper's main loop for ggml's formats, run on a CPU."""

import pytest
import torch
import tvm
from tvm.script import tirx as T

from tuner.ops.tir.parameters import parameter
from tuner.ops.weights.ggml import blocks
from tuner.ops.weights.ggml.formats import FORMATS, PANEL
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml_expansion import Row


def expanding(format):
    """A function that gives one step's values of a panel, as [row, pair, eight columns, 2]."""

    def body():
        w = parameter("w", (format.words, PANEL), "int32")
        values = parameter("values", (PANEL, 4, format.step // 4), "fp32")
        with T.serial(PANEL) as row, T.serial(4) as place:

            def pairs(word):
                return w[word + place // 2, row] >> place % 2 * 16 & 0xFFFF

            own = Row(format, lambda word: w[word, row], pairs, place, lambda a, b, c: a & b ^ c)
            for first in range(0, format.step, 16):
                for at, value in enumerate(own.group(first, 16)):
                    T.buffer_store(values, value, [row, place, first // 4 + at])

    @T.prim_func(s_tir=True)
    def main():
        body()

    return tvm.compile(main, target="llvm")


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_each_threads_values_are_ggmls_to_the_last_bit(format):
    w = torch.empty(format.packed_shape(PANEL, format.step), dtype=torch.int32)
    blocks.draw(format, w, PANEL, format.step, torch.Generator().manual_seed(0))
    values = torch.empty(PANEL, 4, format.step // 4)
    expanding(format)(w[0, 0], values)
    ((_, expected),) = blocks.decoded(format, w, PANEL, format.step)
    assert torch.equal(values.unflatten(2, (-1, 2)).transpose(1, 2).flatten(1), expected)
