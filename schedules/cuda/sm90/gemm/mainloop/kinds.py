"""The main loop for each kind of weight."""

from tuner.ops.gemm.options import GemmSpec
from tuner.schedules.cuda.sm90.gemm.mainloop.dense import DenseMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.ggml import GgmlMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.lowbit import LowBitMainloop
from tuner.schedules.cuda.sm90.gemm.mainloop.sparse import SparseMainloop


def mainloop_for(
    spec: GemmSpec,
) -> type[DenseMainloop | GgmlMainloop | LowBitMainloop | SparseMainloop]:
    if spec.ggml:
        return GgmlMainloop
    if spec.low_bit:
        return LowBitMainloop
    return SparseMainloop if spec.sparse else DenseMainloop
