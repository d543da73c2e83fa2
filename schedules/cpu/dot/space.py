"""The dot product on a CPU: each thread sums a part, in vectors."""

from tuner.ops import Workload
from tuner.schedules.cpu.base import CpuTemplate
from tuner.schedules.device import Device, vector_lanes
from tuner.schedules.generic.cpu.config import RowsConfig
from tuner.schedules.template import Features


class CpuDot(CpuTemplate[RowsConfig]):
    name, op, summary = "cpu.dot", "dot", "vectorised, with a part for each thread"

    def waste(self, config: RowsConfig, workload: Workload, device: Device) -> str | None:
        if config.parallel and device.units == 1:
            return "there is one thread"
        if config.prefetch:
            return "there is no next row"
        if config.vectors > 1 and config.vectors * vector_lanes(device) > workload.shape["n"]:
            return "the vector is too short for any of it to be vectorised"
        return None

    def features(self, config: RowsConfig, workload: Workload, device: Device) -> Features:
        n, span = workload.shape["n"], config.vectors * vector_lanes(device)
        arithmetic = (n % span + n / vector_lanes(device)) / 2000  # the tail is not vectorised
        alone_us = arithmetic * (1 + 1 / config.vectors) + span / 500
        return {"estimate_us": 1 + (1.5 + alone_us / device.units if config.parallel else alone_us)}

    def variant(self, workload: Workload, device: Device) -> dict[str, object]:
        return {**super().variant(workload, device), "threads": device.units}


TEMPLATES = [CpuDot()]
