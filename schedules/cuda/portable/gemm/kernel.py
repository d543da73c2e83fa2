"""The portable GEMMs, scheduled from the declaration."""

import math

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.common import edges
from tuner.schedules.cuda.portable.gemm import wmma
from tuner.schedules.cuda.portable.gemm.config import (
    FRAGMENT,
    ROW_PADDING,
    BlockTile,
    SimtConfig,
    WmmaConfig,
)
from tuner.schedules.device import Device

ThreadAxes = tuple[tuple[str, int], ...]  # names and extents, outermost first


def trace_wmma(config: WmmaConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """Each warp multiplies 16x16 fragments; the accumulators leave through shared memory."""
    dtype = DTYPES[workload.dtype]
    intrinsics = wmma.intrinsics(dtype.long_name)
    sch, product, loads = _pad(config, workload, dequantized=False)
    warps_m, warps_n = config.tile_m // config.warp_m, config.tile_n // config.warp_n
    axes = (("threadIdx.y", warps_m * warps_n), ("threadIdx.x", 32))

    i, j, r = sch.get_loops(product)
    i_block, i_warp, i_part, i_in = sch.split(i, [None, warps_m, config.warp_m // 16, FRAGMENT])
    j_block, j_warp, j_part, j_in = sch.split(j, [None, warps_n, config.warp_n // 16, FRAGMENT])
    r_block, r_part, r_in = sch.split(r, [None, config.tile_k // FRAGMENT, FRAGMENT])
    sch.reorder(j_block, i_block, i_warp, j_warp, r_block, r_part, i_part, j_part, i_in, j_in, r_in)
    warp = sch.fuse(i_warp, j_warp)
    sch.bind(j_block, "blockIdx.y")
    sch.bind(i_block, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")

    def by_fragment(copy: SBlockRV, intrinsic: str) -> SBlockRV:
        rows, columns = sch.get_loops(copy)[-2:]
        row_part, row = sch.split(rows, [None, FRAGMENT])
        column_part, column = sch.split(columns, [None, FRAGMENT])
        sch.reorder(row_part, column_part, row, column)
        sch.unroll(row_part)
        sch.unroll(column_part)
        fragment = sch.blockize(row)
        sch.tensorize(fragment, intrinsic)
        return fragment

    read_x = sch.cache_read(product, 0, wmma.X_SCOPE)
    read_w = sch.cache_read(product, 1, wmma.W_SCOPE)
    write_acc = sch.cache_write(product, 0, wmma.ACC_SCOPE)
    sch.set_scope(write_acc, 0, wmma.SHARED)
    epilogue = sch.get_sblock("epilogue")
    sch.compute_at(read_x, r_part)
    sch.compute_at(read_w, r_part)
    for load in loads:
        sch.compute_at(load, r_block)
    sch.reverse_compute_at(write_acc, warp)
    sch.reverse_compute_at(epilogue, i_block)

    for load in loads:
        _share_copy(sch, load, axes, 16 // dtype.itemsize)
        sch.storage_align(load, 0, axis=0, factor=16, offset=ROW_PADDING // dtype.itemsize)
    elements = sch.fuse(*sch.get_loops(epilogue)[-2:])
    _bind(sch, sch.split(elements, [None, *(extent for _, extent in axes)])[1:], axes)

    zero = sch.decompose_reduction(product, r_block)
    for loop in (r_part, i_part, j_part, *sch.get_loops(zero)[-4:-2]):
        sch.unroll(loop)
    by_fragment(read_x, intrinsics["load_x"])
    by_fragment(read_w, intrinsics["load_w"])
    store = by_fragment(write_acc, intrinsics["store"])
    sch.storage_align(store, 0, axis=0, factor=8, offset=ROW_PADDING // 4)
    sch.tensorize(sch.get_loops(zero)[-2], intrinsics["zero"])
    sch.tensorize(i_in, intrinsics["multiply"])
    return edges.split_edges(sch.mod["main"])


def trace_simt(config: SimtConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """Each thread accumulates a small tile in registers, one outer product for each step of K."""
    sch, product, loads = _pad(config, workload, dequantized=True)
    threads_m, threads_n = config.tile_m // config.thread_m, config.tile_n // config.thread_n

    i, j, r = sch.get_loops(product)
    i_block, i_thread, i_in = sch.split(i, [None, threads_m, config.thread_m])
    j_block, j_thread, j_in = sch.split(j, [None, threads_n, config.thread_n])
    r_block, r_part, r_in = sch.split(r, [None, config.tile_k // 16, 16])
    sch.reorder(j_block, i_block, i_thread, j_thread, r_block, r_part, r_in, i_in, j_in)
    thread = sch.fuse(i_thread, j_thread)
    sch.bind(j_block, "blockIdx.y")
    sch.bind(i_block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")

    sch.set_scope(product, 0, "local")
    epilogue = sch.get_sblock("epilogue")
    sch.reverse_compute_at(epilogue, thread, preserve_unit_loops=True)
    for load in loads:
        sch.compute_at(load, r_block)
        _share_copy(sch, load, (("threadIdx.x", config.threads),), 1)
        # Transposed, so that a thread's values for one step of K lie side by side.
        sch.transform_layout(load, ("write", 0), lambda row, r: (r, row))
        sch.storage_align(load, 0, axis=0, factor=8, offset=ROW_PADDING // 4)

    for loop in (r_in, i_in, j_in, *sch.get_loops(epilogue)[-2:]):
        sch.unroll(loop)
    sch.decompose_reduction(product, r_block)
    return edges.split_edges(sch.mod["main"])


def _pad(
    config: BlockTile, workload: Workload, dequantized: bool
) -> tuple[s_tir.Schedule, SBlockRV, list[SBlockRV]]:
    """Pad the product to whole tiles. Return it with the blocks that copy x and w to shared memory.

    There they lie `dequantized` to 32 bits, or in their own type.
    """
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    product = sch.get_sblock("product")
    tile = [config.tile_m, config.tile_n, config.tile_k]
    if dequantized:
        sch.pad_einsum(product, tile)
    sch.compute_inline(sch.get_sblock("dequantize_x"))
    sch.compute_inline(sch.get_sblock("dequantize_w"))
    if not dequantized:
        sch.pad_einsum(product, tile)
    sch.compute_inline(sch.get_consumers(product)[0])
    loads = [sch.get_sblock(f"{name}{'32' * dequantized}_pad") for name in "xw"]
    for load in loads:
        sch.set_scope(load, 0, wmma.SHARED)
    return sch, product, loads


def _bind(sch: s_tir.Schedule, loops: list[LoopRV], axes: ThreadAxes) -> None:
    for loop, (axis, _) in zip(loops, axes, strict=True):
        sch.bind(loop, axis)


def _share_copy(sch: s_tir.Schedule, copy: SBlockRV, axes: ThreadAxes, widest: int) -> None:
    """Spread a tile's copy over the block's threads, in vectors of up to `widest` elements."""
    rows, columns = sch.get_loops(copy)[-2:]
    extents = [extent for _, extent in axes]
    each = int(sch.get(rows).extent) * int(sch.get(columns).extent) // math.prod(extents)
    vectors, lane = sch.split(columns, [None, min(widest, each)])
    step, *threads = sch.split(sch.fuse(rows, vectors), [None, *extents])
    sch.reorder(*threads, step, lane)
    _bind(sch, threads, axes)
    sch.unroll(step)
    sch.vectorize(lane)
    edges.mark(sch, step, gpu=True)
