"""A declared operator's loops on a GPU: some threads for each row, each with a few vectors."""

from tuner.ops import Workload
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.portable.base import PortableTemplate
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.device import Device
from tuner.schedules.generic.base import FusedTemplate
from tuner.schedules.generic.costs import Work, work_of
from tuner.schedules.generic.cuda.config import ThreadsConfig, lanes_of
from tuner.schedules.generic.fusion import Kernel
from tuner.schedules.template import Features


class CudaLoops(FusedTemplate[ThreadsConfig], PortableTemplate[ThreadsConfig]):
    needs_alignment = True

    def flaw(self, config: ThreadsConfig, workload: Workload, device: Device) -> str | None:
        graph, kernels = self.operator.graphs[workload.dtype], self.kernels(config, workload)
        if config.early_start and not device.has("pdl"):
            return "the device has no programmatic dependent launch"
        if self.form != "rows" and (config.resident or config.cluster > 1):
            return "only a kernel of whole rows can keep or share them"
        if config.cluster > 1 and not (device.has("cluster") and config.threads_per_row >= 128):
            return "a cluster's blocks each hold a part of one row"
        if config.threads * (config.vectors * lanes_of(graph) + 32) > 65536:
            return "the values do not fit in registers"
        for kernel in kernels:
            work = work_of(kernel, workload.shape)
            if config.resident and (work.width > config.span(graph) or _has_lines(kernel)):
                return "the threads do not cover a row"
            if max(self._blocks(config, workload, kernel, work), work.rows) >= 2**31 - 1024:
                return "a grid has fewer than 2^31 blocks and rows"
        return None

    def waste(self, config: ThreadsConfig, workload: Workload, device: Device) -> str | None:
        graph, kernels = self.operator.graphs[workload.dtype], self.kernels(config, workload)
        width = max(work_of(kernel, workload.shape).width for kernel in kernels)
        if config.early_start != device.has("pdl"):
            return "an early start costs nothing"
        if config.span(graph) >= 2 * width and config.span(graph) > 4 * lanes_of(graph):
            return "half of the loads lie beyond the row"
        if config.threads_per_row < 32 and 8 * config.span(graph) < width:
            return "a warp would read short pieces of many rows"
        return super().waste(config, workload, device)

    def features(self, config: ThreadsConfig, workload: Workload, device: Device) -> Features:
        graph, kernels = self.operator.graphs[workload.dtype], self.kernels(config, workload)
        registers, total_us, blocks = config.vectors * lanes_of(graph) + 32, 0.0, 0
        resident = min(65536 // (config.threads * registers), 2048 // config.threads)
        memory_us = self.operator.traffic(workload) / base.MEMORY_BYTES_PER_US / len(kernels)
        for kernel in kernels:
            work = work_of(kernel, workload.shape)
            blocks, steps = (
                self._blocks(config, workload, kernel, work),
                ceil_div(work.width, config.span(graph)),
            )
            per_sm, padding = (
                ceil_div(blocks, device.units),
                steps * config.span(graph) / work.width,
            )
            cycles = (
                per_sm
                * (work.rows * work.instructions * padding / blocks + 40 * config.threads)
                / 128
            )
            reads = 1 if kernel.is_map or config.resident else len(kernel.passes)
            waits = ceil_div(per_sm, resident) * reads * (1 if kernel.is_map else steps)
            latency_us = waits * (0.8 + 0.5 * (config.cluster > 1))
            total_us += 1 + slowest(cycles / base.CYCLES_PER_US, latency_us, memory_us * reads**0.3)
        return {"blocks": blocks, "resident_blocks": resident, "estimate_us": total_us}

    def _blocks(self, config: ThreadsConfig, workload: Workload, kernel: Kernel, work: Work) -> int:
        span = config.span(self.operator.graphs[workload.dtype])
        across = ceil_div(work.width, span) if kernel.is_map else config.cluster
        return ceil_div(work.rows * config.threads_per_row, config.threads) * across


def _has_lines(kernel: Kernel) -> bool:
    """Whether a row has more than one axis."""
    return any(len(each.axes) > 1 for each in kernel.passes)
