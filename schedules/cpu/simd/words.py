"""Operations on 32-bit words that hold several small numbers.

Each is a scalar to a schedule, and becomes its vector instruction once its loop is vectorised.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as T

from tuner.ops.quant_gemv.declaration import Dot
from tuner.ops.weights.ggml.formats import Format

_PURE = tirx.CallEffectKind.Pure.value


def _operation(name: str, lower: Callable[..., Any]) -> Callable[..., Any]:
    """`lower` takes the number of words in a vector, and then the vectors."""
    name = f"tuner.{name}"

    def lowered(call: Any) -> Any:
        kind = call.ty.dtype
        return T.reinterpret(kind, lower(tvm.DataType(kind).lanes, *call.args))

    tvm.ir.register_op_attr(name, "TCallEffectKind", _PURE)
    tvm.ir.register_op_attr(name, "TVectorizable", True)
    tvm.ir.register_op_attr(name, "llvm.FLowerIntrinsic", lowered)
    return lambda first, *others: tirx.call_intrin(first.ty.dtype, name, first, *others)


def _bytes(lanes: int, *vectors: Any) -> list[Any]:
    return [T.reinterpret(f"int8x{4 * lanes}", vector) for vector in vectors]


def _halves(lanes: int, *vectors: Any) -> list[Any]:
    return [T.reinterpret(f"int16x{2 * lanes}", vector) for vector in vectors]


def _x86(kind: str, name: str, *arguments: Any) -> Any:
    return T.call_llvm_pure_intrin(kind, f"llvm.x86.{name}", *arguments)


def _avx2(name: str, kind: str, instruction: str, cast: Callable[..., Any]) -> Callable[..., Any]:
    return _operation(name, lambda lanes, *both: _x86(kind, instruction, *cast(lanes, *both)))


# A sum, plus the four products of the unsigned bytes of one word and the signed bytes of another.
vnni = _operation(
    "vnni",
    lambda lanes, total, *both: _x86(
        f"int32x{lanes}", f"avx512.vpdpbusd.{32 * lanes}", total, *_bytes(lanes, *both)
    ),
)
# The same products, summed in twos into the halves of a word. These three are AVX2's.
_pairs = _avx2("pairs", "int16x16", "avx2.pmadd.ub.sw", _bytes)
_with_signs = _avx2("with_signs", "int8x32", "avx2.psign.b", _bytes)
_dot_halves = _avx2("dot_halves", "int32x8", "avx2.pmadd.wd", _halves)
_add_halves = _operation("add_halves", lambda lanes, *both: operator.add(*_halves(lanes, *both)))


def _plain_pairs(lanes: int, *both: Any) -> Any:
    a, b = _halves(lanes, *both)
    eight = T.Broadcast(T.int16(8), 2 * lanes)
    return (a << eight >> eight) * (b << eight >> eight) + (a >> eight) * (b >> eight)


_signed_pairs = _operation("signed_pairs", _plain_pairs)


# TVM has no type for LLVM's bfloat, so the instruction's operands are cast in LLVM's own language.
_BF16_CAST = """
define <16 x float> @tuner_dot_bf16(<16 x float> %sum, <16 x i32> %a, <16 x i32> %b) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sum, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %new
}
"""
# A sum, plus the two products of the bf16 in two words.
_dot_bf16 = _operation(
    "dot_bf16", lambda lanes, *all: T.call_pure_extern("float32x16", "tuner_dot_bf16", *all)
)


def _fma(total: Any, *both: Any) -> Any:
    a, b = (T.reinterpret("float32", word) for word in both)
    return total + a * b


MULTIPLY_ADD = {"fp32": _fma, "bf16": _dot_bf16, "int8": vnni}


def imports(dtype: str) -> dict[str, str]:
    """The annotations that a loop around a type's `MULTIPLY_ADD` needs."""
    return {"pragma_import_llvm": _BF16_CAST} if dtype == "bf16" else {}


def quant_dot(form: str, format: Format) -> Dot:
    """Build the dot product in one `form`: `vnni`, `avx2` or `generic`. No code of x is -128."""
    # So many words' products can be summed in 16 bits.
    run = 2**15 // (2 * 127 * min(2**format.codes.bits - 1, 128))

    def by_vnni(start: Any, codes: Sequence[Any], xs: Sequence[Any]) -> Any:
        return reduce(lambda total, pair: vnni(total, *pair), zip(codes, xs, strict=True), start)

    def pairs(code: Any, x: Any) -> Any:
        if form == "generic":
            return _signed_pairs(code, x)
        if format.codes.flip:  # the instruction wants one side unsigned
            return _pairs(_with_signs(code, code), _with_signs(x, code))
        return _pairs(code, x)

    def joined(word: Any) -> Any:
        if form == "generic":
            return (word << 16 >> 16) + (word >> 16)
        return _dot_halves(word, T.int32(0x10001))

    def by_halves(start: Any, codes: Sequence[Any], xs: Sequence[Any]) -> Any:
        words = list(map(pairs, codes, xs))
        runs = (reduce(_add_halves, words[at : at + run]) for at in range(0, len(words), run))
        return sum(map(joined, runs), start)

    return Dot(by_vnni, unsigned=True) if form == "vnni" else Dot(by_halves)
