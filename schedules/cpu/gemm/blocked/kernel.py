"""The CPU GEMM, scheduled from the declaration."""

from tvm import s_tir, tirx

from tuner.ops import Workload, get_operator
from tuner.ops.gemm.epilogue import epilogue_of
from tuner.ops.gemm.options import spec_of
from tuner.schedules.common import edges
from tuner.schedules.cpu.gemm.blocked.config import GemmConfig
from tuner.schedules.cpu.simd import packing
from tuner.schedules.device import Device, vector_lanes


def trace(config: GemmConfig, workload: Workload, device: Device) -> tirx.PrimFunc:
    """Each task packs zero-padded fp32 blocks of x and w, and computes one block of y."""
    sch = s_tir.Schedule(get_operator(workload.op).declare(workload))
    product, epilogue = sch.get_sblock("product"), sch.get_sblock("epilogue")
    lanes = vector_lanes(device)
    width = config.vectors * lanes
    along_n = config.vector_axis == "n"

    # Padding while packing keeps every bounds check out of the register tile.
    sch.pad_einsum(product, [*config.tile(device), config.tile_k])
    sch.compute_inline(sch.get_sblock("dequantize_x"))
    sch.compute_inline(sch.get_sblock("dequantize_w"))
    sch.compute_inline(sch.get_consumers(product)[0])
    pack_x, pack_w = sch.get_sblock("x32_pad"), sch.get_sblock("w32_pad")
    pack_rows, pack_vectors = (pack_x, pack_w) if along_n else (pack_w, pack_x)

    i, j, r = sch.get_loops(product)
    across, along = (i, j) if along_n else (j, i)
    across_task, row_tile, row = sch.split(across, [None, config.row_tiles, config.rows])
    factors = [None, config.vector_tiles, config.vectors, lanes]
    along_task, vector_tile, vector, lane = sch.split(along, factors)
    r_block, r_step = sch.split(r, [None, config.tile_k])
    sch.reorder(along_task, across_task, r_block, vector_tile, row_tile, r_step, row, vector, lane)
    sch.compute_at(pack_rows, r_block, preserve_unit_loops=True)
    sch.compute_at(pack_vectors, r_block, preserve_unit_loops=True)
    sch.reverse_compute_at(epilogue, across_task, preserve_unit_loops=True)

    packing.pack_panels(sch, pack_vectors, width, lanes)
    packing.pack_rows(sch, pack_rows, lanes)

    if along_n and epilogue_of(spec_of(workload)).span == 1:
        _, j_inner = sch.split(sch.get_loops(epilogue)[-1], [None, lanes])
        sch.vectorize(j_inner)
        edges.mark(sch, j_inner)
    if not along_n:
        sch.transform_layout(product, ("write", 0), lambda i, j: (j, i))
    sch.storage_align(product, 0, axis=0, factor=32, offset=16)

    sch.parallel(sch.fuse(along_task, across_task))
    sch.unroll(row)
    sch.unroll(vector)  # LLVM would take one vector of three registers apart
    sch.vectorize(lane)
    sch.decompose_reduction(product, r_block)
    return edges.split_edges(sch.mod["main"])
