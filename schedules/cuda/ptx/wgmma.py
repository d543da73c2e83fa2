"""Warpgroup matrix products on K-major tiles in shared memory, under the 128-byte swizzle."""

from dataclasses import replace
from typing import Any

from tvm.backend.cuda.ptx import TABLE, PTXNamespace, register_table
from tvm.script import tirx as T

ROWS = 64  # of one instruction's result
STEP_BYTES = 32  # of each row of both operands


def _int8_up_to_256_columns() -> PTXNamespace:
    """TVM's table stops at 224, where the hardware does not."""
    known = TABLE["wgmma_int_ss"]
    slots = tuple(
        replace(slot, choices=(*slot.choices, "m64n240k32", "m64n256k32"))
        if slot.name == "shape"
        else slot
        for slot in known.slots
    )
    entries = {"wgmma_int_ss_wide": replace(known, name="wgmma_int_ss_wide", slots=slots)}
    register_table(entries)
    return PTXNamespace(entries)


# For each operand type: its instructions, K in one of them, the sums' type, and the operands that
# say that a and b are neither negated nor transposed.
FORMS = {
    "f16": (T.ptx, 16, "f32", (1, 1, 0, 0)),
    "bf16": (T.ptx, 16, "f32", (1, 1, 0, 0)),
    "tf32": (T.ptx, 8, "f32", (1, 1)),
    "e4m3": (T.ptx, 32, "f32", (1, 1)),
    "s8": (_int8_up_to_256_columns(), 32, "s32", ()),
}


@T.inline
def describe(descriptor: Any, tile: Any) -> None:
    """Fill a uint64 with a tile's descriptor: groups of 8 rows lie 64 x 16 bytes apart."""
    T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), tile, 1, 64, 3)


@T.inline
def describe_strips(descriptor: Any, mma_tile: Any) -> None:
    """Of 64 rows in strips of 16 bytes, with no swizzle: 8 rows of a strip lie together."""
    T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), mma_tile, ROWS, 8, 0)


def advanced(descriptor: Any, nbytes: Any) -> Any:
    """A descriptor moved on; it counts its address in units of 16 bytes."""
    return descriptor + T.cast(T.cast(nbytes // 16, "uint32"), "uint64")


@T.inline
def multiply(acc: Any, mma_tile: Any, a: Any, b: Any, ptx_type: str, add: Any) -> None:
    """Start `sums[slab] += a @ b.T` for one step of K. Unless `add`, the sums are overwritten."""
    ptx, k, acc_type, flags = T.meta_var(FORMS[ptx_type])
    count = T.meta_var(int(acc.shape[1]))
    ptx[f"wgmma.mma_async.sync.aligned.m{ROWS}n{2 * count}k{k}.{acc_type}.{ptx_type}.{ptx_type}"](
        *[acc[mma_tile, j] for j in range(count)], a, b, add, *flags
    )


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
