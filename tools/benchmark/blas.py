"""A CPU GEMM against numpy's OpenBLAS, and torch's MKL and oneDNN.

Beside a prepacked weight, MKL and oneDNN also run on weights that they have packed themselves.
"""

from functools import partial

import numpy
import torch

from tools.benchmark import cpu_race
from tuner.measure.operands import Operands
from tuner.ops.core.operator import Tolerance
from tuner.ops.gemm.options import spec_of
from tuner.ops.gemm.reference import unpacked


def _peers(data: Operands) -> dict[str, cpu_race.Turn]:
    workload, (x, _, ours) = data.workload, data.arguments
    plain = [unpacked(workload, arguments[1]).contiguous() for arguments in data.rotation]
    y, mkldnn, mkl = torch.empty_like(ours), torch.ops.mkldnn, torch.ops.mkl
    if workload.dtype == "int8":
        return {"onednn": lambda at: torch._int_mm(x, plain[at].T, out=y)}

    def openblas(at: int) -> torch.Tensor:
        numpy.matmul(x.numpy(), plain[at].numpy().T, out=y.numpy())
        return y

    def onednn(weights: list[torch.Tensor], at: int) -> object:
        return mkldnn._linear_pointwise(x, weights[at], None, "none", [], "")

    peers: dict[str, cpu_race.Turn] = {"onednn": partial(onednn, plain)}
    if prepacked := spec_of(workload).prepacked:
        reordered = [mkldnn._reorder_linear_weight(w, len(x)) for w in plain]
        peers["onednn packed"] = partial(onednn, reordered)
    if workload.dtype != "fp32":
        return peers
    peers |= {"openblas": openblas, "mkl": lambda at: torch.matmul(x, plain[at].T, out=y)}
    if prepacked:
        packed = [mkl._mkl_reorder_linear_weight(w, len(x)) for w in plain]
        peers["mkl packed"] = lambda at: mkl._mkl_linear(x, packed[at], plain[at], None, len(x))
    return peers


tune = cpu_race.against(_peers, Tolerance(2**-6, 2**-6))
