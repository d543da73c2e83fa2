"""Warpgroup matrix products on K-major tiles in shared memory, under the 128-byte swizzle."""

from dataclasses import replace

from tvm.backend.cuda.ptx import TABLE, PTXNamespace, register_table
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.layouts import ROW_BYTES

ROWS = 64  # in one instruction's result: the height of an MMA tile
STEP_BYTES = 32  # of each operand's row that one instruction reads
STEPS = ROW_BYTES // STEP_BYTES  # instructions that cover a swizzled row


def _int8_up_to_256_columns() -> PTXNamespace:
    """Extend TVM's table, which stops at 224 columns where the hardware does not."""
    known = TABLE["wgmma_int_ss"]
    wider = "m64n240k32", "m64n256k32"
    slots = tuple(
        replace(s, choices=(*s.choices, *wider)) if s.name == "shape" else s for s in known.slots
    )
    entries = {"wgmma_int_ss_wide": replace(known, name="wgmma_int_ss_wide", slots=slots)}
    register_table(entries)
    return PTXNamespace(entries)


# For each operand type: its instructions, K in one of them, the accumulator type, and flags that
# say that a and b are neither negated nor transposed.
FORMS = {
    "f16": (T.ptx, 16, "f32", (1, 1, 0, 0)),
    "bf16": (T.ptx, 16, "f32", (1, 1, 0, 0)),
    "tf32": (T.ptx, 8, "f32", (1, 1)),
    "e4m3": (T.ptx, 32, "f32", (1, 1)),
    "s8": (_int8_up_to_256_columns(), 32, "s32", ()),
}


@T.inline
def describe(descriptor: Expr, tile: Expr) -> None:
    """Fill a uint64 with a tile's descriptor: groups of 8 rows lie 64 x 16 bytes apart."""
    T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), tile, 1, 64, 3)


@T.inline
def describe_strips(descriptor: Expr, mma_tile: Expr) -> None:
    """Describe an unswizzled tile of 64 rows in 16-byte strips, with 8 rows of a strip together."""
    T.cuda.wgmma.encode_matrix_descriptor(T.address_of(descriptor), mma_tile, ROWS, 8, 0)


def advanced(descriptor: Expr, nbytes: Expr) -> Expr:
    """Advance a descriptor, which counts its address in units of 16 bytes."""
    return descriptor + T.cast(T.cast(nbytes // 16, "uint32"), "uint64")


@T.inline
def multiply(acc: Buffer, mma_tile: Expr, a: Expr, b: Expr, ptx_type: str, add: Expr) -> None:
    """Issue `acc[mma_tile] += a @ b.T` for one step of K. Unless `add`, it overwrites."""
    ptx, k, acc_type, flags = T.meta_var(FORMS[ptx_type])
    count = T.meta_var(int(acc.shape[1]))
    ptx[f"wgmma.mma_async.sync.aligned.m{ROWS}n{2 * count}k{k}.{acc_type}.{ptx_type}.{ptx_type}"](
        *[acc[mma_tile, j] for j in range(count)], a, b, add, *flags
    )


def multiply_registers(
    acc: Buffer, mma_tile: int, a: list[Expr], b: Expr, ptx_type: str, add: Expr
) -> None:
    """The same for a 16-bit `a` in four registers, which must not change until it is done."""
    count = int(acc.shape[1])
    name = f"wgmma.mma_async.sync.aligned.m{ROWS}n{2 * count}k16.f32.{ptx_type}.{ptx_type}"
    T.evaluate(T.ptx[name](*[acc[mma_tile, j] for j in range(count)], *a, b, add, 1, 1, 0))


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
