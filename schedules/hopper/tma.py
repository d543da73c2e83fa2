"""The tensor memory accelerator: descriptors of matrices, and copies of boxes.

Loads fill what lies outside a matrix with zeros and stores skip it, so ragged edges need no masks.
"""

from typing import Any

import tvm
from tvm.script import tirx as T

_SWIZZLE = {32: 1, 64: 2, 128: 3}  # bytes in a box's row -> CUtensorMapSwizzle
_L2_PROMOTION_256B = 3
_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"


@T.inline
def encode(tensor_map: Any, matrix: Any, row_stride: Any, rows: int, columns: int) -> None:
    """On the host: describe a matrix, to be moved in swizzled boxes of `rows` x `columns`."""
    itemsize = T.meta_var(tvm.DataType(str(matrix.dtype)).bits // 8)
    # A single row's stride is arbitrary in torch, but must still be legal here.
    stride = T.meta_var(T.Select(matrix.shape[0] == 1, matrix.shape[1], row_stride))
    T.tensormap_encode_tiled(
        tensor_map, matrix.data, matrix.shape[1], matrix.shape[0],  # innermost first
        T.cast(stride, "int64") * itemsize, columns, rows, 1, 1,
        descriptor_dtype=matrix.dtype, rank=2, swizzle=_SWIZZLE[columns * itemsize],
        l2_promotion=_L2_PROMOTION_256B,
    )  # fmt: skip


@T.inline
def prefetch_descriptor(tensor_map: Any) -> None:
    """Start fetching a descriptor, which the first copy would otherwise wait for."""
    T.ptx["prefetch.tensormap"](T.address_of(tensor_map))


@T.inline
def prefetch(tensor_map: Any, row: Any, column: Any) -> None:
    """Start fetching a box into L2."""
    T.ptx["cp.async.bulk.prefetch.tensor.2d.L2.global"](T.address_of(tensor_map), column, row)


@T.inline
def load(
    box: Any, tensor_map: Any, row: Any, column: Any, barrier: Any, sharers: int = 1, mask: Any = 0
) -> None:
    """Load a box. With several sharers it lands in every block whose bit is set in `mask`."""
    if sharers == 1:
        T.ptx[_LOAD](box, T.address_of(tensor_map), column, row, barrier)
    else:
        T.ptx[_LOAD + ".multicast::cluster"](
            box, T.address_of(tensor_map), column, row, barrier, T.cast(mask, "uint16")
        )


@T.inline
def store(box: Any, tensor_map: Any, row: Any, column: Any) -> None:
    """Store a box, as a group of its own."""
    T.ptx[_STORE](T.address_of(tensor_map), column, row, box)
    T.ptx.cp.async_.bulk.commit_group()


@T.inline
def wait_stores_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` stores have read their boxes."""
    T.ptx.cp.async_.bulk.wait_group.read(pending)
