"""wgmma with a 2:4 first operand, which TVM's table of instructions lacks."""

from dataclasses import replace

from tvm.backend.cuda.ptx import TABLE, PTXNamespace, register_table
from tvm.backend.cuda.ptx.table import InstructionEntry, ModifierSlot, OperandSlot
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.ptx import wgmma


def _sparse(family: str, source: str) -> InstructionEntry:
    """Derive the sparse form: twice the K, and the 2:4 metadata and its selector after b."""
    dense = TABLE[f"wgmma_{family}_{source}"]
    action, sync, aligned, shape, *types = dense.slots
    k = 32 if family.endswith("16") else 64
    shape = replace(shape, choices=tuple(f"m64n{n}k{k}" for n in range(8, 257, 8)))
    acc, a, b, *rest = dense.operands
    metadata = OperandSlot("sp_meta", dtype="u32")
    selector = OperandSlot("sp_sel", kind="imm", choices=("0", "1"))
    return replace(
        dense,
        name=f"{dense.name}_sparse",
        slots=(action, ModifierSlot("sp", ("sp",)), sync, aligned, shape, *types),
        operands=(acc, a, b, metadata, selector, *rest),
    )


_ENTRIES = {
    entry.name: entry
    for family in ("f16", "bf16", "fp8", "int")
    for entry in (_sparse(family, "ss"), _sparse(family, "rs"))
}
register_table(_ENTRIES)
_PTX = PTXNamespace(_ENTRIES)


def multiply(
    acc: Buffer,
    mma_tile: int,
    a: list[Expr],
    b: Expr,
    metadata: Expr,
    half: int,
    ptx_type: str,
    add: Expr,
) -> None:
    """Issue a sparse wgmma over 64 bytes of each row of b. `a` is a descriptor or four registers.

    A 16-bit type's word of metadata serves two instructions, and `half` says which this is.
    """
    _, k, acc_type, flags = wgmma.FORMS[ptx_type]
    count = int(acc.shape[1])
    name = f"wgmma.mma_async.sp.sync.aligned.m64n{2 * count}k{2 * k}.{acc_type}"
    T.evaluate(
        _PTX[f"{name}.{ptx_type}.{ptx_type}"](
            *[acc[mma_tile, j] for j in range(count)], *a, b, metadata, half * (k == 16), add,
            *flags[: 4 if len(a) == 1 else 3],
        )
    )  # fmt: skip
