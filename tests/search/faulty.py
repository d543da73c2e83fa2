"""Templates that go wrong in every way that a real one might. Workers import them from here."""

import ctypes
import signal
import time
from dataclasses import dataclass

import torch

from tuner.schedules.cpu.gemm.blocked.space import CpuGemm
from tuner.schedules.knobs import Config, knob
from tuner.schedules.template import VendorTemplate

FAULTS = {
    "half": ("wrong_result", "elements of y are wrong"),
    "one_element": ("wrong_result", "1 of 8192 elements of y are wrong; the first, at [63, 5]"),
    "past_the_end": ("wrong_result", "out of bounds, after y"),
    "scratch_overrun": ("wrong_result", "out of bounds, before scratch"),
    "clobbers_input": ("wrong_result", "wrote to its input x"),
    "raises": ("run_error", "no such launch"),
    "crashes": ("crash", "SIGSEGV"),
    "hangs": ("timeout", "no result within"),
}
_OF_MEMORY = ("starved", "killed", "greedy")


@dataclass(frozen=True)
class FaultyConfig(Config):
    fault: str = knob(*FAULTS, "illegal_access", "ragged_only", "slow", "none", *_OF_MEMORY)


def shifted(tensor, elements):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + elements)


class Faulty(VendorTemplate):
    name, op, backend, summary = "tests.faulty", "gemm", "faulty", "goes wrong"
    targets, config_type, sources, packages = ("cpu", "cuda"), FaultyConfig, (__name__,), ()

    def __init__(self, *faults):
        self.faults = faults

    def waste(self, config, workload, device):
        return None if config.fault in self.faults else "not under test"

    def scratch_bytes(self, config, workload, device):
        return 256

    def bind(self, config, workload, device):
        def kernel(x, w, y, scratch):
            assert (scratch.dtype, scratch.shape) == (torch.int8, (256,))
            rows = len(x) // 2 if config.fault == "half" else len(x)
            torch.matmul(x[:rows], w.T, out=y[:rows])
            match config.fault:
                case "one_element":
                    y[-1, 5] += 0.01
                case "past_the_end":
                    shifted(y, y.numel()).zero_()
                case "scratch_overrun":
                    shifted(scratch, -1).zero_()
                case "clobbers_input":
                    x[0, 0] = 0
                case "raises":
                    raise RuntimeError("no such launch")
                case "crashes":
                    ctypes.string_at(0)
                case "starved":
                    torch.empty(2**60, dtype=torch.uint8)
                case "killed":  # as by Linux, when memory runs out
                    signal.raise_signal(signal.SIGKILL)
                case "greedy":
                    x.new_empty(2**40)
                case "hangs":
                    time.sleep(3600)
                case "slow":
                    time.sleep(0.3)
                case "illegal_access":
                    y[torch.tensor([10**9], device=y.device)] = 0
                case "ragged_only":
                    y[len(y) // 8 * 8 :] = 0

        return kernel


class Uncompilable(CpuGemm):
    name = "tests.uncompilable"

    def trace(self, config, workload, device):
        raise ValueError("this schedule is impossible")


@dataclass(frozen=True)
class SluggishConfig(Config):
    algorithm: int = knob(0, 1)


class Sluggish(VendorTemplate):
    name, op, backend, summary = "tests.sluggish", "gemm", "sluggish", "right, and equally slow"
    targets, config_type, sources, packages = ("cpu",), SluggishConfig, (__name__,), ()

    def bind(self, config, workload, device):
        def kernel(x, w, y):
            time.sleep(0.02)
            y.copy_(x.float() @ w.float().T)

        return kernel
