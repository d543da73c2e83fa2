"""Warpgroup matrix products on K-major tiles in shared memory, under the 128-byte swizzle."""

from typing import Any

from tvm.script import tirx as T

PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
ROWS = 64  # of one instruction's result
STEP_K = 16  # of 16-bit elements


@T.inline
def describe(descriptor: Any, tile: Any) -> None:
    """Fill a uint64 with a tile's descriptor: groups of 8 rows lie 64 x 16 bytes apart."""
    T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), tile, 1, 64, 3)


def advanced(descriptor: Any, elements: Any) -> Any:
    """A descriptor moved on by 16-bit elements; it counts its address in units of 16 bytes."""
    return descriptor + T.cast(elements // 8, "uint64")


@T.inline
def multiply(sums: Any, slab: Any, a: Any, b: Any, columns: int, dtype: str, add: Any) -> None:
    """Start `sums[slab] += a @ b.T` for one step of K. Unless `add`, the sums are overwritten."""
    ptx = T.meta_var(PTX_TYPES[dtype])
    T.ptx[f"wgmma.mma_async.sync.aligned.m{ROWS}n{columns}k{STEP_K}.f32.{ptx}.{ptx}"](
        *[sums[slab, j] for j in range(columns // 2)], a, b, add,
        1, 1, 0, 0,  # a and b: not negated, not transposed
    )  # fmt: skip


@T.inline
def begin() -> None:
    T.ptx.wgmma.fence.sync.aligned()


@T.inline
def commit() -> None:
    T.ptx.wgmma.commit_group.sync.aligned()


@T.inline
def wait(pending: int) -> None:
    """Wait until all but the last `pending` committed batches are done."""
    T.ptx.wgmma.wait_group.sync.aligned(pending)


def position(index: Any, lane: Any) -> tuple[Any, Any]:
    """The row, among its warp's 16, and the column of a lane's sum number `index`."""
    return lane // 4 + index // 2 % 2 * 8, index // 4 * 8 + lane % 4 * 2 + index % 2


@T.inline
def round_pair(packed: Any, low: Any, high: Any, dtype: str) -> None:
    """Round two sums into the halves of a uint32."""
    T.ptx[f"cvt.rn.{PTX_TYPES[dtype]}x2.f32"](packed, high, low)


def half_of(packed: Any, which: Any, dtype: str) -> Any:
    """The low (0) or high (1) 16-bit value in a uint32, as fp32."""
    bits = T.cast(packed >> T.cast(which * 16, "uint32"), "uint16")
    return T.cast(T.reinterpret(dtype, bits), "float32")
