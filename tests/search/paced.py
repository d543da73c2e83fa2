"""Vendors whose speed is known, since they sleep. Workers import them from here."""

import time
from dataclasses import dataclass

import torch

from tuner.schedules.knobs import Config, knob
from tuner.schedules.template import VendorTemplate


@dataclass(frozen=True)
class Pace(Config):
    step: int = knob(1, 0)  # so that a search of one trial finds the slower


class Brisk(VendorTemplate):
    name, op, backend, summary = "tests.brisk", "gemm", "brisk", "sleeps"
    targets, config_type, sources, packages = ("cpu",), Pace, (__name__,), ()
    seconds = (0.0005, 0.004)

    def bind(self, config, workload, device):
        def kernel(x, w, y):
            time.sleep(self.seconds[config.step])
            torch.matmul(x, w.T, out=y)

        return kernel


class Idle(Brisk):
    name, backend, seconds = "tests.idle", "idle", (0.0015, 0.009)
