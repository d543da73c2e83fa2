"""The tensor memory accelerator: descriptors of matrices, and copies of boxes.

Loads fill what lies outside a matrix with zeros and stores skip it, so ragged edges need no masks.
"""

from dataclasses import dataclass
from typing import Any

from tvm.script import tirx as T

from tuner.schedules.cuda.ptx.memory import strides_of

SWIZZLES = {32: 1, 64: 2, 128: 3}  # bytes in a box's row -> CUtensorMapSwizzle
_L2_PROMOTION_128B = 2  # with 256, a product that memory bounds is up to 15% slower
_ROUND_TO_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32; wgmma would only truncate
_STORE = "cp.async.bulk.tensor.2d.global.shared::cta.tile.bulk_group"


@dataclass(frozen=True)
class Multicast:
    """`count` blocks each load a part of a tile, and multicast it to all those in `mask`."""

    count: int = 1
    own: Any = 0
    mask: Any = None


@T.inline
def encode(tensor_map: Any, matrix: Any, rows: int, row_bytes: int, tf32: bool = False) -> None:
    """On the host: describe a matrix, to be moved in boxes of `rows` x `row_bytes`."""
    itemsize, (height, width) = T.meta_var((matrix.dtype.bits // 8, matrix.shape))
    # A single row's stride is arbitrary in torch, but must still be legal here.
    stride = T.meta_var(T.Select(height == 1, width, strides_of(matrix)[0]))
    T.tensormap_encode_tiled(
        tensor_map, matrix.data, width, height,  # innermost first
        T.cast(stride, "int64") * itemsize, row_bytes // itemsize, rows, 1, 1,
        descriptor_dtype=matrix.dtype, rank=2, swizzle=SWIZZLES.get(row_bytes, 0),
        l2_promotion=_L2_PROMOTION_128B, force_cu_dtype=_ROUND_TO_TF32 if tf32 else -1,
    )  # fmt: skip


def prefetch_descriptors(*tensor_maps: Any) -> None:
    """Start fetching descriptors, which the first copies would otherwise wait for."""
    for tensor_map in tensor_maps:
        T.evaluate(T.ptx["prefetch.tensormap"](T.address_of(tensor_map)))


@T.inline
def prefetch_bytes(source: Any, nbytes: Any) -> None:
    T.ptx["cp.async.bulk.prefetch.L2.global"](source, T.cast(nbytes, "uint32"))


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
    name, extras = _load("cp.async.bulk.tensor.2d", mask, policy)
    T.evaluate(T.ptx[name](box, T.address_of(tensor_map), column, row, barrier, *extras))


def load_bytes(to: Any, source: Any, nbytes: Any, barrier: Any, mask: Any, policy: Any) -> None:
    """As `load`, for bytes that lie together."""
    name, extras = _load("cp.async.bulk", mask, policy)
    T.evaluate(T.ptx[name](to, source, T.cast(nbytes, "uint32"), barrier, *extras))


def _load(kind: str, mask: Any, policy: Any) -> tuple[str, list[Any]]:
    name, extras = f"{kind}.shared::cluster.global.mbarrier::complete_tx::bytes", []
    if mask is not None:
        name, extras = f"{name}.multicast::cluster", [T.cast(mask, "uint16")]
    if policy is not None:
        name, extras = f"{name}.L2::cache_hint", [*extras, policy]
    return name, extras


def store(box: Any, tensor_map: Any, row: Any, column: Any) -> None:
    T.evaluate(T.ptx[_STORE](T.address_of(tensor_map), column, row, box))


def commit_stores() -> None:
    T.evaluate(T.ptx.cp.async_.bulk.commit_group())


@T.inline
def wait_stores_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` commits have read their boxes."""
    T.ptx.cp.async_.bulk.wait_group.read(pending)
