"""Addresses in global and shared memory, and loads and stores of a few values."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm_ffi
from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.ptx.arithmetic import opaque, round_pair


@dataclass(frozen=True)
class View:
    """A tensor in another argument's memory. Without `strides`, it is a contiguous matrix."""

    data: Expr
    shape: tuple[Expr | None, ...]
    dtype: tvm_ffi.dtype
    strides: tuple[Expr, ...] | None = None

    @classmethod
    def of_words(cls, scratch: Buffer, skipped: Expr, width: Expr) -> "View":
        """View a kernel's scratch as rows of 32-bit words, after the `skipped` words."""
        start = T.reinterpret("int64", scratch.data) + 4 * T.cast(skipped, "int64")
        return cls(T.reinterpret("handle", start), (None, width), tvm_ffi.dtype("float32"))


def strides_of(matrix: Buffer | View) -> Sequence[Expr]:
    return matrix.strides or (matrix.shape[1], 1)


def address(matrix: Buffer | View, row: Expr, column: Expr) -> Expr:
    """The address of an element, computed in 64 bits since its offset may exceed 2^31."""
    row_stride, column_stride = strides_of(matrix)
    offset = T.cast(row, "int64") * row_stride + T.cast(column, "int64") * column_stride
    start = T.reinterpret("int64", matrix.data)
    return T.reinterpret("handle", start + offset * (matrix.dtype.bits // 8))


def row_address(tensor: Buffer, *place: Expr) -> Expr:
    """The address, as an int64, of the row with these leading indices."""
    steps = zip(place, tensor.strides, strict=False)
    offset = sum(T.cast(index, "int64") * stride for index, stride in steps)
    return T.reinterpret("int64", tensor.data) + tensor.dtype.bits // 8 * offset


def evict_first() -> Expr:
    """An L2 policy for data that is read once."""
    policy = T.alloc_local((1,), "uint64")
    T.evaluate(T.ptx["createpolicy.fractional.L2::evict_first.b64"](policy[0]))
    return policy[0]


def streaming_load(takes_policy: bool) -> str:
    """The instruction that loads 16 bytes which an SM reads once."""
    return f"ld.global.L1::no_allocate{'.L2::cache_hint' * takes_policy}.L2::256B.v4.b32"


def prefetch(source: Expr) -> None:
    """Start bringing a line into L2."""
    T.evaluate(T.ptx["prefetch.global.L2"](source))


def in_block(rank: Expr, shared: Expr) -> Expr:
    """The address of the same place in the shared memory of another block of the cluster."""
    remote, local = T.alloc_local((1,), "uint32"), T.cuda.cvta_generic_to_shared(shared)
    T.evaluate(T.ptx.mapa.shared__cluster.u32(remote[0], local, T.cast(rank, "uint32")))
    return remote[0]


def fence_async_proxy() -> None:
    """Order this thread's accesses to shared memory before those of TMA and wgmma."""
    T.evaluate(T.ptx.fence.proxy.async_.shared__cta())


def _access(count: int, dtype: str) -> tuple[str, int]:
    """The type suffix of an instruction that moves so many values, and its register count."""
    bits = count * DTYPES[dtype].bits
    return (f"v{bits // 32}.b32", bits // 32) if bits > 32 else (f"b{bits}", 1)


def load_values(source: Expr, count: int, dtype: str) -> list[Expr]:
    """Start loading up to four neighbouring floats, each into the low bits of a uint32.

    This is PTX, since the compiler may move a plain load above the wait for the previous kernel.
    """
    kind, size = _access(count, dtype)
    words, per_word = T.alloc_local((size,), "uint32"), 32 // DTYPES[dtype].bits
    T.evaluate(T.ptx[f"ld.global.{kind}"](*(words[at] for at in range(size)), source))
    return [words[at // per_word] >> T.uint32(at % per_word * 16) for at in range(count)]


def store_values(to: Expr, words: Sequence[Expr], dtype: str, space: str = "global") -> None:
    """Round the 32-bit values in up to four uint32 to `dtype`, and store them side by side."""
    kind, size = _access(len(words), dtype)
    if DTYPES[dtype].bits == 16:
        packed = T.alloc_local((size,), "uint32")
        for at in range(size):
            round_pair(packed[at], words[2 * at], words[min(2 * at + 1, len(words) - 1)], dtype)
        words = [packed[at] for at in range(size)]
    T.evaluate(T.ptx[f"st.{space}.{kind}"](to, *words))


def shared_address(pointer: Expr) -> Expr:
    """In a register, so that a constant which is added to it becomes a load's own offset."""
    return opaque(T.cuda.cvta_generic_to_shared(pointer))
