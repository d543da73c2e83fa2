"""Row quantisation in one pass: load a group, find its largest magnitude, divide and round."""

from tvm.ir import Expr
from tvm.script import tirx as T
from tvm.tirx import Buffer, PrimFunc

from tuner.ops import Workload
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.quantize_rows.declaration import scale_for
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.ops.tir.expressions import nearest_code, size_bits
from tuner.ops.weights.sparse.patterns import PATTERNS
from tuner.schedules.cuda.collective.block_reduce import BlockReduce
from tuner.schedules.cuda.ptx import arithmetic, pdl
from tuner.schedules.cuda.ptx.memory import address
from tuner.schedules.cuda.signature import argument, entry, size
from tuner.schedules.cuda.sm90.gemm.mainloop import lifting
from tuner.schedules.cuda.sm90.quantize_rows.config import VECTOR, QuantizeConfig
from tuner.schedules.device import Device


@T.inline
def _divide(ratios: Buffer, divisor: Expr, bounded: bool) -> None:
    """Divide with correct rounding, by Markstein's correction of a product with the reciprocal.

    Both sides are first scaled to put the divisor near 1, so that the remainder cannot underflow.
    Unless they are `bounded`, ratios are cut to a size that saturates every code.
    """
    exponent: T.let = T.reinterpret("int32", divisor) >> 23
    if exponent > 0 and exponent < 254:
        power: T.float32 = T.reinterpret("float32", 254 - exponent << 23)
        near_one: T.float32 = divisor * power
        reciprocal: T.float32 = T.float32(1) / near_one
        for i in T.unroll(VECTOR):
            scaled: T.float32 = ratios[i] * power
            if not bounded:
                T.ptx["min.NaN.f32"](scaled, scaled, T.float32(1024))
                T.ptx["max.NaN.f32"](scaled, scaled, T.float32(-1024))
            guess: T.float32 = scaled * reciprocal
            T.ptx.fma.rn.f32(ratios[i], guess, near_one, -scaled)
            T.ptx.fma.rn.f32(ratios[i], -ratios[i], reciprocal, guess)
    else:
        for i in T.unroll(VECTOR):
            ratios[i] = ratios[i] / divisor


def trace(config: QuantizeConfig, workload: Workload, device: Device) -> PrimFunc:
    spec = QuantizeSpec.of(workload)
    source, target = DTYPES[spec.dtype], DTYPES[spec.out_dtype]
    row_threads, vectors, warps = config.threads_per_row, config.vectors, config.threads // 32
    in_words, out_words = VECTOR * source.bits // 32, VECTOR * target.bits // 32
    m, k = size("m"), size("k")
    length = spec.group_size or k
    groups = T.truncdiv(k - 1, length) + 1 if spec.group_size else 1
    kind = "v2.b32" if out_words == 2 else "b32"

    def value(words: Buffer, v: Expr, i: Expr) -> Expr:
        per_word = VECTOR // in_words
        bits = words[v, i // per_word] >> T.cast(i % per_word * source.bits, "uint32")
        return arithmetic.to_float(bits, spec.dtype)

    @T.inline
    def encode(packed: Buffer, ratios: Buffer) -> None:
        for word in T.unroll(out_words):
            packed[word] = T.uint32(0)
        if spec.out_dtype == "fp8":
            pair = T.local_scalar("uint16")
            for i in T.unroll(VECTOR // 2):
                T.ptx["cvt.rn.satfinite.e4m3x2.f32"](pair, ratios[2 * i + 1], ratios[2 * i])
                packed[i // 2] |= T.cast(pair, "uint32") << T.cast(i % 2 * 16, "uint32")
        else:
            for i in T.unroll(VECTOR):
                code = T.meta_var(nearest_code(ratios[i], spec.out_dtype) & (1 << target.bits) - 1)
                packed[i * target.bits // 32] |= T.cast(code << i * target.bits % 32, "uint32")

    @T.inline
    def store_lifted(codes: Buffer, staged: Buffer, own: Expr, row: Expr, thread: Expr) -> None:
        """Store the lifted row from its codes in shared memory, four windows at a time."""
        words, pair = T.alloc_local((2 * out_words,), "uint32"), T.meta_var(2 // target.per_element)
        for at in T.serial(thread % row_threads, codes.shape[1] // (8 * pair), step=row_threads):
            lifting.gather(
                words, at * 4, PATTERNS[spec.lift].windows, k // 2, 8 * pair, "shared",
                lambda source: staged.ptr_to([own, source * pair]),
            )  # fmt: skip
            to = T.meta_var(address(codes, row, at * 8 * pair))
            T.ptx[f"st.global.v{2 * out_words}.b32"](to, *[words[i] for i in range(2 * out_words)])

    @T.prim_func
    def main() -> None:
        x = argument("x", (m, k), spec.dtype)
        scale = argument("scale", (size("given"),), "fp32")
        codes = argument("codes", (m, size("stored_k")), spec.out_dtype)
        scales = argument("scales", (m, size("groups")), "fp32", (size("s0"), size("s1")))
        T.device_entry()
        block = T.cta_id([T.truncdiv(m * groups - 1, config.threads // row_threads) + 1])
        warp = T.warp_id([warps])
        lane = T.lane_id([32])
        pool = T.SMEMPool()
        reducer = BlockReduce(pool, row_threads, config.threads, 1, 1, "int32")
        shape = T.meta_var((config.threads // row_threads, config.span // target.per_element))
        staged = T.meta_var(pool.alloc(shape, "uint8", align=16) if spec.lifts else None)
        pool.commit()
        thread = T.meta_var(warp * 32 + lane)
        own, member = T.meta_var((thread // row_threads, thread % row_threads))
        group: T.int32 = block * (config.threads // row_threads) + own
        row: T.int32 = T.truncdiv(group, groups)
        first: T.int32 = T.truncmod(group, groups) * length + member * VECTOR
        end: T.int32 = T.Select(row < m, T.min((T.truncmod(group, groups) + 1) * length, k), 0)
        if config.early_start:
            pdl.wait()

        words = T.alloc_local((vectors, in_words), "uint32")
        for v in T.unroll(vectors):
            for half in T.unroll(in_words // 4):
                for i in T.unroll(4):
                    words[v, half * 4 + i] = T.uint32(0)
                at = T.meta_var(first + v * row_threads * VECTOR)
                T.ptx["ld.global.v4.b32"](
                    *[words[v, half * 4 + i] for i in range(4)], address(x, row, at + half * 4),
                    pred=at < end, preserve_dst=True,
                )  # fmt: skip

        if config.early_start:
            pdl.launch_dependents()

        divisor = T.alloc_local((1,), "float32")
        if spec.computes_scale:
            largest = T.alloc_local((1,), "int32")
            largest[0] = 0
            for i in T.unroll(vectors * VECTOR):
                largest[0] = T.max(largest[0], size_bits(value(words, i // VECTOR, i % VECTOR)))
            reducer.reduce_serially(largest, T.max, thread)
            divisor[0] = scale_for(largest[0], spec.out_dtype)
            if row < m and member == 0:
                T.ptx["st.global.f32"](address(scales, row, T.truncmod(group, groups)), divisor[0])
        else:
            own_scale = T.meta_var(scale.ptr_to([T.min(row, scale.shape[0] - 1)]))
            T.ptx["ld.global.b32"](divisor[0], own_scale)

        ratios, packed = T.alloc_local((VECTOR,), "float32"), T.alloc_local((2,), "uint32")
        for v in T.unroll(vectors):
            column: T.let = first + v * row_threads * VECTOR
            if column < end:
                for i in T.unroll(VECTOR):
                    ratios[i] = value(words, v, i)
                _divide(ratios, divisor[0], spec.computes_scale)
                encode(packed, ratios)
                byte = T.meta_var(column // target.per_element)
                results = T.meta_var([packed[i] for i in range(out_words)])
                if spec.lifts:
                    T.ptx[f"st.shared.{kind}"](staged.ptr_to([own, byte]), *results)
                else:
                    T.ptx[f"st.global.{kind}"](address(codes, row, byte), *results)
        if spec.lifts:
            T.cuda.cta_sync()
            if row < m:
                store_lifted(codes, staged, own, row, thread)

    return entry(main, workload, config.early_start)
