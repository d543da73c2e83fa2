"""Vendors whose speed is known. Workers import them from here.

They put the worker's clock forward by many seconds, so that no load on the machine reorders them.
"""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from tuner.measure import timing
from tuner.schedules.knobs import Config, knob
from tuner.schedules.template import VendorTemplate


class Clock(SimpleNamespace):
    ahead = 0.0

    def perf_counter(self):
        return time.perf_counter() + self.ahead


CLOCK = Clock(monotonic=time.monotonic, sleep=time.sleep)


@dataclass(frozen=True)
class Pace(Config):
    step: int = knob(1, 0)  # so that a search of one trial finds the slower


class Brisk(VendorTemplate):
    name, op, backend, summary = "tests.brisk", "gemm", "brisk", "takes the time that it says"
    targets, config_type, sources, packages = ("cpu",), Pace, (__name__,), ()
    seconds = (50.0, 400.0)

    def bind(self, config, workload, device):
        timing.time = CLOCK

        def kernel(x, w, y):
            CLOCK.ahead += self.seconds[config.step]
            torch.matmul(x, w.T, out=y)

        return kernel


class Idle(Brisk):
    name, backend, seconds = "tests.idle", "idle", (150.0, 900.0)
