"""Tile schedulers are plain integer code, so a CPU runs them too."""

import itertools
import random

import pytest
import torch
import tvm
from tvm.script import tirx as T

from tuner.schedules.cuda.collective.tile_scheduler import GroupedWorkTile, TileScheduler
from tuner.schedules.cuda.signature import argument, size
from tuner.schedules.toolchain import build  # noqa: F401 (it gives TVM our CUDA compiler)

TILE, SLOTS = (4, 8), 3


def counter(cluster, swizzle, target):
    """Each block adds its group's number, counted from one, to every element of its tiles."""
    m, n, groups, blocks = size("m"), size("n"), size("groups"), cluster[0] * cluster[1]
    grid = TileScheduler((m, n), TILE, cluster, swizzle, SLOTS)

    @T.inline
    def walk(ends, y, block):
        work = GroupedWorkTile(grid, block % blocks, groups, lambda group: ends[group])
        tile: T.int32 = block // blocks
        work.seek(tile)
        while work.found():
            for i, j in T.grid(*TILE):
                if work.row + i < work.end and work.column + j < n:
                    y[work.row + i, work.column + j] += work.group + 1
            tile = tile + SLOTS
            work.seek(tile)

    @T.prim_func
    def main() -> None:
        ends = argument("ends", (groups,), "int32", align=4)
        y = argument("y", (m, n), "int32", align=4)
        if target == "cuda":
            T.device_entry()
            block = T.cta_id([SLOTS * blocks])
            T.thread_id([1])
            walk(ends, y, block)
        else:
            for each in T.serial(SLOTS * blocks):
                walk(ends, y, each)

    with tvm.target.Target.from_device(target) as machine:
        return tvm.compile(tvm.IRModule({"main": main}), machine, tir_pipeline="tirx")["main"]


@pytest.mark.parametrize(("cluster", "swizzle"), [((1, 1), 1), ((2, 1), 4), ((2, 2), 2)])
def test_each_element_of_each_group_is_in_one_tile(target, cluster, swizzle):
    kernel, draw = counter(cluster, swizzle, target), random.Random(0)
    for _ in range(30):
        rows = [1, *(draw.choice([0, 0, 1, 8, 9, 75]) for _ in range(draw.randrange(6)))]
        draw.shuffle(rows)
        ends = torch.tensor([*itertools.accumulate(rows)], dtype=torch.int32, device=target)
        y = ends.new_zeros(sum(rows), draw.choice([1, 16, 41]))
        kernel(ends, y)
        owners = torch.arange(1, len(rows) + 1).repeat_interleave(torch.tensor(rows))
        assert torch.equal(y.cpu().long(), owners[:, None].expand(y.shape))
