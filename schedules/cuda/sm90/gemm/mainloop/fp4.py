"""fp4 to int8 in shared memory. Hopper has no fp4 units, but twice an fp4 is a whole number."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

# Tables for prmt, of a byte for each of the eight magnitudes: 0, 1, 2, 3, 4, 6, 8, 12, and negated.
_POSITIVE = (0x03020100, 0x0C080604)
_NEGATIVE = (0xFDFEFF00, 0xF4F8FAFC)


@T.inline
def four_to_int8(result: Expr, nibbles: Expr) -> None:
    """Convert the low four nibbles to four bytes.

    A selector with its top bit set gives 0xFF or 0 by the chosen byte's sign. So the first lookup
    gives 0 for a negative value. The second has no such table, and is given zeros for the others.
    """
    positive, negative = T.local_scalar("uint32"), T.local_scalar("uint32")
    signs: T.let = nibbles & T.uint32(0x8888)
    T.ptx.prmt.b32(positive, *map(T.uint32, _POSITIVE), nibbles)
    T.ptx.prmt.b32(negative, *map(T.uint32, _NEGATIVE), nibbles & (signs - (signs >> 3)))
    T.ptx.or_.b32(result, positive, negative)


@T.inline
def dequantize(
    packed: Buffer, stage: Expr, wide: Buffer, phase: Expr, thread: Expr, threads: int
) -> None:
    """Rows of 64 bytes under TMA's 64-byte swizzle become rows of 128 under wgmma's."""
    chunks = T.meta_var(int(packed.shape[1]) * 4)
    source, result = T.alloc_local((4,), "uint32"), T.alloc_local((8,), "uint32")
    for it in T.unroll(-(-chunks // threads)):
        chunk: T.let = it * threads + thread
        row, place = T.meta_var((chunk // 4, chunk % 4))
        if chunk < chunks:
            at = T.meta_var(packed.ptr_to([stage, row, (place ^ (row // 2 % 4)) * 16]))
            T.ptx.ld.shared.v4.b32(*[source[i] for i in range(4)], at)
            for i in T.unroll(8):
                four_to_int8(result[i], source[i // 2] >> T.cast(i % 2 * 16, "uint32"))
            for half in T.unroll(2):
                to = T.meta_var(wide.ptr_to([phase, row, ((place * 2 + half) ^ (row % 8)) * 16]))
                T.ptx.st.shared.v4.b32(to, *[result[half * 4 + i] for i in range(4)])
