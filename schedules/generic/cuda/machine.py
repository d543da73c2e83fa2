"""A GPU's loads, stores and arithmetic for a declared operator."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce
from operator import or_

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer

from tuner.ops.core.dtypes import DTYPES
from tuner.schedules.cuda.ptx import arithmetic
from tuner.schedules.cuda.ptx.arithmetic import instruction
from tuner.schedules.device import Device
from tuner.schedules.generic.cuda.arithmetic import GpuArithmetic
from tuner.schedules.generic.lowering.machine import Lanes, Machine, PerVector, Vectored
from tuner.schedules.generic.lowering.operands import Operands


class Gpu(GpuArithmetic, Machine):
    """Memory is reached through PTX, since a plain load may move above `pdl.wait`."""

    aligns_vectors, scope = True, "local"

    def __init__(self, operands: Operands, device: Device) -> None:
        super().__init__(operands)
        self._has_fp8 = device.has("fp8")
        self.evicts = False  # whether what is moved now is the first to leave the caches

    def each_lane(self, lanes: int) -> AbstractContextManager[Expr]:
        loop: AbstractContextManager[Expr] = T.unroll(lanes)
        return loop

    def load(self, name: str, offset: Expr, is_inside: Expr | None = None) -> Expr:
        return self._loaded(name, lambda _: offset, 1, 1, lambda _: is_inside)(0, 0)

    def load_vectors(self, name: str, offsets: PerVector, tile: Vectored) -> Lanes:
        return self._loaded(name, offsets, tile.count, tile.lanes, tile.is_inside)

    def _loaded(
        self, name: str, offsets: PerVector, count: int, lanes: int, is_inside: PerVector
    ) -> Lanes:
        bits = DTYPES[self.operands.tensors[name][0]].bits
        words = T.alloc_local((count, max(bits * lanes // 32, 1)), "uint32")
        with T.unroll(count) as vector:
            guard = {} if (test := is_inside(vector)) is None else {"pred": test}
            for kind, address, own in self._pieces(name, offsets(vector), words, vector, lanes):
                T.evaluate(T.ptx[f"ld.global{'.cs' * self.evicts}.{kind}"](*own, address, **guard))

        def element(vector: Expr, lane: Expr) -> Expr:
            if bits < 64:
                return words[vector, lane * bits // 32] >> T.cast(lane * bits % 32, "uint32")
            low, high = (T.cast(words[vector, 2 * lane + at], "uint64") for at in range(2))
            return high << T.uint64(32) | low

        return element

    def load_spans(self, name: str, offsets: PerVector, tile: Vectored, step: int) -> Lanes:
        lanes = tile.lanes

        def start(at: Expr) -> Expr:
            return offsets(at // step) + T.cast(at % step * lanes, "int64")

        bits = self._loaded(
            name, start, tile.count * step, lanes, lambda at: tile.is_inside(at // step)
        )
        return lambda vector, at: bits(vector * step + at // lanes, at % lanes)

    def store_vector(self, name: str, offset: Expr, values: PerVector, lanes: int) -> None:
        words = self.packed(values, self.operands.tensors[name][0], lanes)
        for kind, address, own in self._pieces(name, offset, words, 0, lanes):
            T.evaluate(T.ptx[f"st.global{'.cs' * self.evicts}.{kind}"](address, *own))

    def packed(self, values: PerVector, dtype: str, lanes: int) -> Buffer:
        """A vector's values, rounded and side by side in one row of words."""
        bits, count = DTYPES[dtype].bits, max(DTYPES[dtype].bits * lanes // 32, 1)
        words, per_word = T.alloc_local((1, count), "uint32"), min(max(32 // bits, 1), lanes)
        with T.unroll(count) as at:
            own = [self.kept(values(at * 32 // bits + lane)) for lane in range(per_word)]
            if bits == 16:
                pair = (T.reinterpret("uint32", value) for value in (own[0], own[-1]))
                arithmetic.round_pair(words[0, at], *pair, dtype)
            elif bits == 64:
                half = self.encoded(own[0], dtype) >> T.cast(at % 2 * 32, "uint64")
                T.buffer_store(words, T.cast(half, "uint32"), [0, at])
            else:
                codes = self._codes(own, dtype)
                width = bits * len(own) // len(codes)
                shifted = [
                    T.cast(code, "uint32") << T.uint32(i * width) for i, code in enumerate(codes)
                ]
                T.buffer_store(words, reduce(or_, shifted), [0, at])
        return words

    def _codes(self, values: Sequence[Expr], dtype: str) -> list[Expr]:
        """The bits of each value, or of each pair where the hardware rounds two at once."""
        if dtype == "int8" and values[0].ty.dtype == "float32":
            return [instruction("cvt.rni.sat.s8.f32", own, dtype="int32") & 0xFF for own in values]
        if dtype != "fp8" or not self._has_fp8:
            return [self.encoded(value, dtype) for value in values]
        pairs = zip(values[::2], values[1::2] or values, strict=True)
        name = "cvt.rn.satfinite.e4m3x2.f32"
        return [instruction(name, high, low, dtype="uint16") for low, high in pairs]

    def _pieces(
        self, name: str, offset: Expr, words: Buffer, vector: Expr, lanes: int
    ) -> list[tuple[str, Expr, list[Expr]]]:
        """The type, the address and the registers of each instruction that moves a vector."""
        dtype, buffer, start = self.operands.tensors[name]
        own, count = DTYPES[dtype], min(int(words.shape[1]), 4)
        kind = f"v{count}.b32" if count > 1 else f"b{own.bits * lanes}"
        first = (
            T.reinterpret("int64", buffer.data) + start + offset * own.itemsize // own.per_element
        )
        return [
            (
                kind,
                T.reinterpret("handle", first + 4 * at),
                [words[vector, at + i] for i in range(count)],
            )
            for at in range(0, int(words.shape[1]), count)
        ]
