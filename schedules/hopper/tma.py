"""The tensor memory accelerator: descriptors of matrices, and copies of boxes.

Loads fill what lies outside a matrix with zeros and stores skip it, so ragged edges need no masks.
"""

from typing import Any

from tvm.script import tirx as T

from tuner.schedules.hopper.operands import strides_of

_SWIZZLE = {32: 1, 64: 2, 128: 3}  # bytes in a box's row -> CUtensorMapSwizzle
_L2_PROMOTION_256B = 3
_ROUND_TO_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32; wgmma would only truncate
_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"


@T.inline
def encode(tensor_map: Any, matrix: Any, rows: int, row_bytes: int, tf32: bool = False) -> None:
    """On the host: describe a matrix, to be moved in swizzled boxes of `rows` x `row_bytes`."""
    itemsize, (height, width) = T.meta_var((matrix.dtype.bits // 8, matrix.shape))
    # A single row's stride is arbitrary in torch, but must still be legal here.
    stride = T.meta_var(T.Select(height == 1, width, strides_of(matrix)[0]))
    T.tensormap_encode_tiled(
        tensor_map, matrix.data, width, height,  # innermost first
        T.cast(stride, "int64") * itemsize, row_bytes // itemsize, rows, 1, 1,
        descriptor_dtype=matrix.dtype, rank=2, swizzle=_SWIZZLE[row_bytes],
        l2_promotion=_L2_PROMOTION_256B, force_cu_dtype=_ROUND_TO_TF32 if tf32 else -1,
    )  # fmt: skip


@T.inline
def prefetch_descriptor(tensor_map: Any) -> None:
    """Start fetching a descriptor, which the first copy would otherwise wait for."""
    T.ptx["prefetch.tensormap"](T.address_of(tensor_map))


@T.inline
def prefetch(tensor_map: Any, row: Any, column: Any) -> None:
    """Start fetching a box into L2."""
    T.ptx["cp.async.bulk.prefetch.tensor.2d.L2.global"](T.address_of(tensor_map), column, row)


def load(
    box: Any,
    tensor_map: Any,
    row: Any,
    column: Any,
    barrier: Any,
    mask: Any = None,
    policy: Any = None,
) -> None:
    """Load a box: into every block whose bit is set in `mask`, and under an L2 `policy`."""
    name, extras = _LOAD, []
    if mask is not None:
        name, extras = f"{name}.multicast::cluster", [T.cast(mask, "uint16")]
    if policy is not None:
        name, extras = f"{name}.L2::cache_hint", [*extras, policy]
    T.evaluate(T.ptx[name](box, T.address_of(tensor_map), column, row, barrier, *extras))


@T.inline
def store(box: Any, tensor_map: Any, row: Any, column: Any) -> None:
    """Store a box, as a group of its own."""
    T.ptx[_STORE](T.address_of(tensor_map), column, row, box)
    T.ptx.cp.async_.bulk.commit_group()


@T.inline
def wait_stores_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` stores have read their boxes."""
    T.ptx.cp.async_.bulk.wait_group.read(pending)
