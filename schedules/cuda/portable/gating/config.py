"""The knobs of portable gating."""

from __future__ import annotations

from dataclasses import dataclass

from tuner.schedules.knobs import Config, knob


@dataclass(frozen=True)
class PortableGatingConfig(Config):
    threads: int = knob(32, 128)
