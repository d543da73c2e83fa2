"""The tensor memory accelerator: descriptors of tensors of any rank, and copies of their boxes.

Loads fill what lies outside a tensor with zeros and stores skip it, so ragged edges need no masks.
Sizes and coordinates come in torch's order, with the contiguous axis last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, Var

from tuner.schedules.cuda.ptx.memory import View, strides_of

SWIZZLES = {32: 1, 64: 2, 128: 3}  # bytes in a box's row -> CUtensorMapSwizzle
_L2_PROMOTIONS = {64: 1, 128: 2}  # with 256 bytes, a product that memory bounds is up to 15% slower
_ROUND_TO_TF32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32; wgmma would only truncate


@dataclass(frozen=True)
class Multicast:
    """`count` blocks each load their `own` part of a tile, and send it to all those in `mask`."""

    count: int = 1
    own: Expr = 0
    mask: Expr | None = None


def new_descriptor() -> Expr:
    """On the host: allocate a descriptor, which `encode` fills."""
    return T.Bind(T.tvm_stack_alloca("tensormap", 1), T.handle("tensormap").ty)


def encode(
    descriptor: Expr,
    tensor: Buffer | View,
    box: Sequence[int],
    axes: Sequence[int] | None = None,
    tf32: bool = False,
    swizzled: bool = True,
    fetched_bytes: int = 128,
) -> None:
    """On the host: describe a tensor, with its `axes` in this order, to be moved in such boxes.

    L2 fetches `fetched_bytes` around whatever a load misses.
    """
    itemsize, axes = tensor.dtype.bits // 8, [*(axes or range(len(box)))][::-1]
    # The stride of a dimension of one is arbitrary in torch, but must still be legal here.
    strides = [
        T.Select(tensor.shape[axis] == 1, T.int64(16), stride * itemsize)
        for axis in axes[1:]
        for stride in [T.cast(strides_of(tensor)[axis], "int64")]
    ]
    T.evaluate(
        T.tensormap_encode_tiled(
            descriptor, tensor.data, *(tensor.shape[axis] for axis in axes), *strides,
            *box[::-1], *[1] * len(box), descriptor_dtype=tensor.dtype, rank=len(box),
            swizzle=SWIZZLES.get(box[-1] * itemsize, 0) if swizzled else 0,
            l2_promotion=_L2_PROMOTIONS[fetched_bytes],
            force_cu_dtype=_ROUND_TO_TF32 if tf32 else -1,
        )
    )  # fmt: skip


def _address(descriptor: Expr) -> Expr:
    """A load may be given the address itself, so that it can choose among descriptors."""
    return T.address_of(descriptor) if isinstance(descriptor, Var) else descriptor


def prefetch_descriptors(*descriptors: Expr) -> None:
    """Start fetching descriptors, which the first copies would otherwise wait for."""
    for descriptor in descriptors:
        T.evaluate(T.ptx["prefetch.tensormap"](T.address_of(descriptor)))


def prefetch(descriptor: Expr, at: Sequence[Expr]) -> None:
    """Start fetching a box into L2."""
    name = f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global"
    T.evaluate(T.ptx[name](_address(descriptor), *at[::-1]))


def prefetch_bytes(source: Expr, nbytes: Expr) -> None:
    T.evaluate(T.ptx["cp.async.bulk.prefetch.L2.global"](source, T.cast(nbytes, "uint32")))


def load(
    box: Expr,
    descriptor: Expr,
    at: Sequence[Expr],
    barrier: Expr,
    mask: Expr | None = None,
    policy: Expr | None = None,
) -> None:
    """Load a box: into every block whose bit is set in `mask`, and under an L2 `policy`."""
    name, extras = _load(f"cp.async.bulk.tensor.{len(at)}d", mask, policy)
    T.evaluate(T.ptx[name](box, _address(descriptor), *at[::-1], barrier, *extras))


def load_bytes(
    to: Expr, source: Expr, nbytes: Expr, barrier: Expr, mask: Expr | None, policy: Expr | None
) -> None:
    """Load contiguous bytes, with the same `mask` and `policy` as `load`."""
    name, extras = _load("cp.async.bulk", mask, policy)
    T.evaluate(T.ptx[name](to, source, T.cast(nbytes, "uint32"), barrier, *extras))


def _load(kind: str, mask: Expr | None, policy: Expr | None) -> tuple[str, list[Expr]]:
    name, extras = f"{kind}.shared::cluster.global.mbarrier::complete_tx::bytes", []
    if mask is not None:
        name, extras = f"{name}.multicast::cluster", [T.cast(mask, "uint16")]
    if policy is not None:
        name, extras = f"{name}.L2::cache_hint", [*extras, policy]
    return name, extras


def store(box: Expr, descriptor: Expr, at: Sequence[Expr]) -> None:
    name = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.tile.bulk_group"
    T.evaluate(T.ptx[name](T.address_of(descriptor), *at[::-1], box))


def commit_stores() -> None:
    T.evaluate(T.ptx.cp.async_.bulk.commit_group())


def wait_stores_read(pending: int) -> None:
    """Wait until all but this thread's last `pending` commits have read their boxes."""
    T.evaluate(T.ptx.cp.async_.bulk.wait_group.read(pending))
