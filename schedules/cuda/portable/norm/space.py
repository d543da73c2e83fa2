"""Row reductions on any GPU, for any size and alignment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tuner.ops import ROWS, Workload, get_operator
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config, knob
from tuner.schedules.common.norm import RowsTemplate, blocks_of
from tuner.schedules.common.tiling import ceil_div, extents, oversized

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc


@dataclass(frozen=True)
class PortableRowsConfig(Config):
    threads_per_row: int = knob(32, 64, 128, 256, 512, 1024)


class PortableRows(RowsTemplate[PortableRowsConfig]):
    family = "cuda"
    summary = "sm_80 or later, any size: a block for each row, which it reads at every pass"
    targets = ("cuda",)
    config_type = PortableRowsConfig
    sources = (
        __name__,
        "tuner.schedules.cuda.portable.threads",
        "tuner.schedules.toolchain.nvrtc",
        *RowsTemplate.shared_parts,
    )
    packages = ("apache-tvm", "nvrtc")
    online = False

    def applies(self, workload: Workload, device: Device) -> bool:
        return device.capability >= 80 and extents(workload)[0] < 2**31

    def waste(self, config: PortableRowsConfig, workload: Workload, device: Device) -> str | None:
        threads = config.threads_per_row
        if threads > 32 and oversized(threads, threads // 2, extents(workload)[1]):
            return "half of the threads have no value"
        return None

    def features(
        self, config: PortableRowsConfig, workload: Workload, device: Device
    ) -> Mapping[str, float]:
        (rows, width), threads = extents(workload), config.threads_per_row
        waves = ceil_div(rows, device.units * min(2048 // threads, 32))
        return {"waves": waves, "estimate_us": 2 + waves * (1 + 0.4 * ceil_div(width, threads))}

    def declared(self, config: PortableRowsConfig, workload: Workload) -> PrimFunc:
        from tuner.ops.norm.declaration import declare

        op = get_operator(self.op)
        if op not in ROWS:
            return op.declare(workload)
        # TVM cannot place barriers around a loop whose extent is in shared memory.
        rows = declare(workload, config.threads_per_row * self.online, skips=False)
        return op.signed(rows, workload)

    def trace(self, config: PortableRowsConfig, workload: Workload, device: Device) -> PrimFunc:
        from tvm import s_tir

        from tuner.schedules.cuda.portable.threads import spread

        sch = s_tir.Schedule(self.declared(config, workload))
        row = sch.get_sblock("row")
        sch.bind(sch.get_loops(row)[0], "blockIdx.x")
        blocks = dict(blocks_of(sch, row))
        # A row of any width has no room on the chip, and a number is cheaper than a barrier.
        for name in [name for name in blocks if name.startswith(("keep", "number"))]:
            sch.compute_inline(blocks.pop(name))
        for name, block in blocks.items():
            if name.startswith(("reduce", "lane")):
                sch.set_scope(block, 0, "shared")
            for loop in sch.get_loops(block):
                spread(sch, loop, config.threads_per_row)
        return sch.mod["main"]


class OnlineRows(PortableRows):
    """For the operators of two passes; one of a single pass reads its row only twice anyway."""

    summary = "sm_80 or later, any size: one read for a row's statistics, and one for its result"
    online = True

    def __init__(self, op: str) -> None:
        self.op, self.name = op, f"cuda.online_{op}"
