"""Vector loads and stores of 16 bytes, and their conversion to and from fp32 registers."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.schedules.cuda.layouts import lanes as lanes
from tuner.schedules.cuda.ptx import arithmetic


@T.inline
def load(words: Buffer, at: Expr, source: Expr, inside: Expr) -> None:
    """Start filling `words[at]`; with zeros, unless the vector is `inside` its tensor."""
    for i in T.unroll(4):
        words[at, i] = T.uint32(0)
    four = T.meta_var([words[at, i] for i in range(4)])
    T.ptx["ld.global.v4.b32"](*four, source, pred=inside, preserve_dst=True)


def value(words: Buffer, at: Expr, lane: Expr, dtype: str) -> Expr:
    per_word = lanes(dtype) // 4
    bits = words[at, lane // per_word] >> T.cast(lane % per_word * 16, "uint32")
    return arithmetic.to_float(bits, dtype)


@T.inline
def pack(words: Buffer, at: Expr, values: Buffer, dtype: str) -> None:
    """Round a vector's values into `words[at]`."""
    for i in T.unroll(4):
        if dtype == "fp32":
            words[at, i] = T.reinterpret("uint32", values[i])
        else:
            low, high = T.meta_var([T.reinterpret("uint32", values[2 * i + j]) for j in range(2)])
            arithmetic.round_pair(words[at, i], low, high, dtype)


@T.inline
def store(to: Expr, words: Buffer, at: Expr) -> None:
    T.ptx["st.global.v4.b32"](to, *[words[at, i] for i in range(4)])
