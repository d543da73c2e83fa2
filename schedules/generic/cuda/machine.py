"""A GPU's loads, stores and arithmetic for a declared operator."""

from contextlib import AbstractContextManager

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.ptx import arithmetic
from tuner.schedules.generic.lowering.arithmetic import Arithmetic
from tuner.schedules.generic.lowering.tile import Lanes, Machine, PerVector


class GpuArithmetic(Arithmetic):
    def kept(self, value: Expr) -> Expr:
        return arithmetic.in_registers([value], str(value.ty.dtype))[0]

    def exp(self, x: Expr) -> Expr:
        return arithmetic.exp(x)

    def div(self, a: Expr, b: Expr) -> Expr:
        """It is within two ulps, and has none of an exact division's branches."""
        return _instruction("div.full.f32", a, b)

    def inverse(self, x: Expr) -> Expr:
        return _instruction("rcp.approx.ftz.f32", x)

    def extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        return _instruction(f"{op}.NaN.f32", a, b)


class Gpu(GpuArithmetic, Machine):
    """Memory is reached through PTX, since a plain load may move above `pdl.wait`."""

    aligns_vectors, scope = True, "local"

    def each_lane(self, lanes: int) -> AbstractContextManager[Expr]:
        loop: AbstractContextManager[Expr] = T.unroll(lanes)
        return loop

    def load(self, name: str, offset: Expr) -> Expr:
        return self.load_vectors(name, lambda _: offset, 1, 1)(0, 0)

    def load_vectors(self, name: str, offsets: PerVector, count: int, lanes: int) -> Lanes:
        bits = DTYPES[self.operands.tensors[name][0]].bits
        words = T.alloc_local((count, max(bits * lanes // 32, 1)), "uint32")
        with T.unroll(count) as vector:
            for kind, address, own in self._pieces(name, offsets(vector), words, vector, lanes):
                T.evaluate(T.ptx[f"ld.global.{kind}"](*own, address))

        def element(vector: Expr, lane: Expr) -> Expr:
            if bits < 64:
                return words[vector, lane * bits // 32] >> T.cast(lane * bits % 32, "uint32")
            low, high = (T.cast(words[vector, 2 * lane + at], "uint64") for at in range(2))
            return high << T.uint64(32) | low

        return element

    def load_spans(self, name: str, offsets: PerVector, count: int, lanes: int, step: int) -> Lanes:
        def start(at: Expr) -> Expr:
            return offsets(at // step) + T.cast(at % step * lanes, "int64")

        bits = self.load_vectors(name, start, count * step, lanes)
        return lambda vector, at: bits(vector * step + at // lanes, at % lanes)

    def store_vector(self, name: str, offset: Expr, values: PerVector, lanes: int) -> None:
        dtype = self.operands.tensors[name][0]
        bits, count = DTYPES[dtype].bits, max(DTYPES[dtype].bits * lanes // 32, 1)
        words, per_word = T.alloc_local((1, count), "uint32"), min(max(32 // bits, 1), lanes)
        with T.unroll(count) as at:
            own = [values(at * 32 // bits + lane) for lane in range(per_word)]
            if bits == 16:
                pair = (T.reinterpret("uint32", value) for value in (own[0], own[-1]))
                arithmetic.round_pair(words[0, at], *pair, dtype)
            elif bits == 64:
                half = self.encoded(own[0], dtype) >> T.cast(at % 2 * 32, "uint64")
                T.buffer_store(words, T.cast(half, "uint32"), [0, at])
            else:
                codes = (T.cast(self.encoded(value, dtype), "uint32") for value in own)
                shifted = [code << T.uint32(lane * bits) for lane, code in enumerate(codes)]
                T.buffer_store(words, sum(shifted[1:], shifted[0]), [0, at])
        for kind, address, own in self._pieces(name, offset, words, 0, lanes):
            T.evaluate(T.ptx[f"st.global.{kind}"](address, *own))

    def _pieces(
        self, name: str, offset: Expr, words: Buffer, vector: Expr, lanes: int
    ) -> list[tuple[str, Expr, list[Expr]]]:
        """The type, the address and the registers of each instruction that moves a vector."""
        dtype, buffer, start = self.operands.tensors[name]
        itemsize, count = DTYPES[dtype].itemsize, min(int(words.shape[1]), 4)
        kind = f"v{count}.b32" if count > 1 else f"b{8 * itemsize * lanes}"
        first = T.reinterpret("int64", buffer.data) + start + offset * itemsize
        return [
            (
                kind,
                T.reinterpret("handle", first + 4 * at),
                [words[vector, at + i] for i in range(count)],
            )
            for at in range(0, int(words.shape[1]), count)
        ]


def _instruction(name: str, *operands: Expr) -> Expr:
    result = T.alloc_local((1,), "float32")
    T.evaluate(T.ptx[name](result[0], *operands))
    return result[0]
