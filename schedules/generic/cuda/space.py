"""An operator's loops on a GPU: some threads for each row, each with a few vectors."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from tuner.ops import Operand, Operator, Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.norm.op import RowOperator
from tuner.schedules.common.tiling import ceil_div, slowest
from tuner.schedules.cuda.portable.base import PortableTemplate, lacks_pdl
from tuner.schedules.cuda.sm90 import base
from tuner.schedules.device import Device
from tuner.schedules.generic.base import FusedTemplate
from tuner.schedules.generic.costs import Work
from tuner.schedules.generic.cuda.config import Layout, ThreadsConfig
from tuner.schedules.template import Features

_SHORT_ROW = 1024
_L2_BYTES = 50 << 20  # an H100's, as are the rates


class CudaLoops(FusedTemplate[ThreadsConfig], PortableTemplate[ThreadsConfig]):
    needs_alignment = True

    def layout(self, config: ThreadsConfig, workload: Workload) -> Layout:
        return config.layout(self.lanes(workload))

    def lanes(self, workload: Workload) -> int:
        return _lanes(self.operator, workload)

    def alignment(self, workload: Workload) -> bool | None:
        """Whether kernels are built for aligned rows alone, or for ragged ones. None is both."""
        return None

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        return not misalignment and super().takes_layout(operand, strides, misalignment)

    def flaw(self, config: ThreadsConfig, workload: Workload, device: Device) -> str | None:
        layout = self.layout(config, workload)
        if layout.cluster > 1 and not device.has("cluster"):
            return "the device has no clusters"
        if layout.cluster > 1 and layout.threads_per_row < 128:
            return "a cluster's blocks each hold a part of one row"
        if layout.threads * (layout.values + 32) > 65536:
            return "the values do not fit in registers"
        for work in self.works(workload, config):
            if layout.reads == "resident" and work.width > layout.span:
                return "the threads do not cover a row"
            if layout.reads == "resident" and work.has_lines:
                return "a row in registers has one axis"
            if layout.reads == "online" and not work.has_online_form:
                return "its passes cannot be joined"
            if max(_blocks(layout, work), work.rows) > base.MAX_SIZE // 2:
                return "a grid has at most 2^30 blocks and rows"
        return lacks_pdl(config, device)

    def waste(self, config: ThreadsConfig, workload: Workload, device: Device) -> str | None:
        layout, works = self.layout(config, workload), self.works(workload, config)
        if getattr(config, "early_start", device.has("pdl")) != device.has("pdl"):
            return "an early start costs nothing"
        rows = [work.width for work in works if work.reductions or layout.reads == "resident"]
        width = max(rows or [work.width for work in works])
        spare = layout.span if rows else layout.values
        least = self.layout(self.config_type.space()[0], workload).span
        if spare >= 2 * width and spare > (least if rows else layout.lanes):
            return "half of the loads lie beyond the row"
        if layout.threads_per_row < 32 and 8 * layout.span < width:
            return "a warp would read short pieces of many rows"
        if layout.evict and (
            layout.reads == "resident" or self.operator.traffic(workload) < _L2_BYTES
        ):
            return "no row is driven out of L2 before it is read again"
        if not rows and layout.threads_per_row < layout.threads:
            return "a map's rows get as many threads as they need"
        return super().waste(config, workload, device)

    def features(self, config: ThreadsConfig, workload: Workload, device: Device) -> Features:
        layout, works = self.layout(config, workload), self.works(workload, config)
        resident = min(65536 // (layout.threads * (layout.values + 32)), 2048 // layout.threads)
        bytes_moved = self.operator.traffic(workload) / len(works)
        total_us, per_sm, padding = 0.0, 0, 1.0
        for work in works:
            blocks = _blocks(layout, work)
            per_sm = ceil_div(blocks, base.usable_sms(device.units, layout.cluster))
            steps = ceil_div(work.width, layout.span) if work.reductions else 1
            padding = blocks * layout.threads * layout.values * steps / (work.rows * work.width)
            own = work.instructions / work.width * layout.values * steps
            cycles = per_sm * layout.threads * (own + 40) / 128
            reads = 1 + work.reductions - (layout.reads == "online")
            reads = 1 if layout.reads == "resident" else reads
            waits = ceil_div(per_sm, resident) * reads * steps
            latency_us = waits * (0.8 + 0.5 * (layout.cluster > 1))
            # A row is read again from L2, unless the rows in flight outgrow a share of that.
            in_flight = bytes_moved / 2 * min(resident / per_sm, 1)
            missed = max(1 - _L2_BYTES * (0.7 if layout.evict else 0.35) / in_flight, 0)
            memory_us = bytes_moved * (1 + (reads - 1) * missed / 2) / base.MEMORY_BYTES_PER_US
            busy_us = slowest(cycles / base.CYCLES_PER_US, latency_us, memory_us)
            if work.reductions:  # memory idles while a block reduces, unless another has loads
                busy_us += latency_us / resident / steps + 0.015 * (layout.cluster - 1) * busy_us
            total_us += base.launch_us(layout.early_start) - 1 + busy_us
        return {
            "blocks_per_sm": per_sm,
            "resident_blocks": resident,
            "tile_waste": 1 - 1 / padding,
            "estimate_us": total_us,
        }


class HopperLoops(CudaLoops):
    """Each kernel is built either for rows that are whole vectors, or for those that are not."""

    family = "hopper"

    def layout(self, config: ThreadsConfig, workload: Workload) -> Layout:
        """After an early start's wait, 64-bit indices would delay the first load."""
        return replace(super().layout(config, workload), index="int32")

    def lanes(self, workload: Workload) -> int:
        """Half vectors spare a short row its ragged ends, which cost as much as its middle."""
        width = [*workload.shape.values()][-1]
        is_short = width < _SHORT_ROW and isinstance(self.operator, RowOperator)
        return 4 if is_short and width % 8 == 4 else super().lanes(workload)

    def alignment(self, workload: Workload) -> bool:
        return [*workload.shape.values()][-1] % self.lanes(workload) == 0

    def applies(self, workload: Workload, device: Device) -> bool:
        """It keeps to 32-bit sizes, as its stored kernels may."""
        if not super().applies(workload, device):
            return False
        (work,), lanes = self.works(workload), self.lanes(workload)
        count = work.rows * (8 if work.reductions else work.width // lanes)
        return max(count, *workload.shape.values()) <= base.MAX_SIZE - 2048

    def variant(self, workload: Workload, device: Device) -> dict[str, Any]:
        own = {"aligned": self.alignment(workload), "lanes": self.lanes(workload)}
        return super().variant(workload, device) | own

    def takes_layout(self, operand: Operand, strides: tuple[int, ...], misalignment: int) -> bool:
        if operand.name not in self.operator.strided:
            return super().takes_layout(operand, strides, misalignment)
        itemsize, apart = DTYPES[operand.dtype].itemsize, strides[0] * (operand.shape[0] > 1)
        if operand.shape[-1] * itemsize % 16:  # a ragged kernel has vectors only of dense rows
            is_dense = strides[0] == operand.shape[-1]
            return super().takes_layout(operand, strides, misalignment * is_dense)
        is_aligned = apart * itemsize % 16 == 0 and apart < 2**31
        return is_aligned and super().takes_layout(operand, strides, misalignment)


def _blocks(layout: Layout, work: Work) -> int:
    if work.reductions or layout.reads == "resident":
        return ceil_div(work.rows * layout.threads_per_row, layout.threads) * layout.cluster
    return ceil_div(work.rows * ceil_div(work.width, layout.values), layout.threads)


@lru_cache(1024)
def _lanes(op: Operator, workload: Workload) -> int:
    """The elements in a vector: 16 bytes of fp32, or of 16 bits if any tensor has as few."""
    return 8 if any(DTYPES[t.dtype].itemsize <= 2 for t in op.operands(workload) if t.shape) else 4
