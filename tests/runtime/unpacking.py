"""A CPU vendor that, like cuSPARSELt, takes scratch and its own layout of a sparse weight."""

import torch

from tuner.ops.gemm.options import mnk, spec_of
from tuner.ops.weights.packed import Derivation
from tuner.ops.weights.sparse import format as sparse_format
from tuner.schedules.knobs import Config
from tuner.schedules.template import VendorTemplate


class Unpacking(VendorTemplate):
    name, op, backend, summary = "tests.unpacking", "gemm", "unpacking", "keeps w dense"
    targets, config_type, sources, packages = ("cpu",), Config, (__name__,), ()

    def derivation(self, workload):
        (_, n, k), pattern = mnk(workload), spec_of(workload).pattern
        return Derivation(
            self.backend, lambda packed: sparse_format.unpack(packed, n, k, workload.dtype, pattern)
        )

    def scratch_bytes(self, config, workload, device):
        m, n, _ = mnk(workload)
        return 4 * m * n

    def bind(self, config, workload, device):
        def kernel(x, w, bias, y, scratch):
            sums = scratch.view(torch.float32).view(y.shape)
            y.copy_(torch.addmm(bias.float(), x.float(), w.float().T, out=sums))

        return kernel
