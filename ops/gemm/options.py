"""A GEMM workload's options, with their defaults and the rules between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tuner.ops.core.dtypes import FLOATS, LOW_PRECISION
from tuner.ops.core.epilogue import Epilogue, InputNorm
from tuner.ops.core.operator import Option, defaults_of
from tuner.ops.core.parsing import choice_parser, dtype_parser, parse_bool
from tuner.ops.core.workload import Options, OptionValue, Workload
from tuner.ops.weights.expanded import Expanded
from tuner.ops.weights.ggml.formats import FORMATS, Format, find_format
from tuner.ops.weights.lowbit.format import (
    BLOCK_COLUMNS,
    CODE_BITS,
    FP4_GROUPS,
    GROUP_SIZES,
    LowBitFormat,
)
from tuner.ops.weights.sparse.patterns import DENSE, PATTERNS, Pattern

BLOCK = 128  # values along K, and rows of w, that share a block scale
MOST_INT8_K = (2**31 - 1) // 128**2  # the accumulators are int32
SPARSE_DTYPES = ("bf16", "fp16", *LOW_PRECISION)

_ACTIVATION = choice_parser(
    ("none", "relu", "gelu", "gelu_tanh", "silu", "swiglu"),
    {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
)
_LAYOUT = choice_parser(
    ("none", "tensor", "row", "block"),
    {"per_tensor": "tensor", "per_row": "row", "token": "row", "channel": "row"},
)


def _codes(name: str, value: object) -> str:
    return find_format(value) or choice_parser(("none", *CODE_BITS, *FORMATS))(name, value)


def _group_size(name: str, value: object) -> int:
    return int(choice_parser([*map(str, GROUP_SIZES)])(name, value))


OPTIONS = {
    "bias": Option(False, parse_bool, "add a vector to every row"),
    "activation": Option("none", _ACTIVATION, "applied after the bias"),
    "residual": Option(False, parse_bool, "add a matrix like the result, last of all"),
    "x_scale": Option("none", _LAYOUT, "what shares one scale of x"),
    "w_scale": Option("none", _LAYOUT, "what shares one scale of w"),
    "out_dtype": Option("bf16", dtype_parser((*FLOATS, "int32")), "the type of y"),
    "fast_accum": Option(False, parse_bool, "fp8 sums may stay in the tensor cores' 14 bits"),
    "allow_tf32": Option(False, parse_bool, "fp32 operands may be rounded to TF32"),
    "lifted": Option(False, parse_bool, "x comes lifted for a sliding pattern"),
    "prepacked": Option(
        False, parse_bool, "w comes from tuner.prepack; it matters on a CPU", in_packing=True
    ),
    "w_dtype": Option("none", _codes, "the format of a quantised w", in_packing=True),
    "group_size": Option(BLOCK_COLUMNS, _group_size, "its columns for a scale", in_packing=True),
    "zero_points": Option(False, parse_bool, "its groups have zero points", in_packing=True),
}
LOW_BIT_OPTIONS = ("w_dtype", "group_size", "zero_points")


def type_defaults(dtype: str) -> dict[str, OptionValue]:
    """The defaults that depend on the operands' type."""
    return {"x_scale": "row", "w_scale": "row"} if dtype in LOW_PRECISION else {"out_dtype": dtype}


@dataclass(frozen=True)
class GemmSpec:
    """All that a workload says besides its sizes."""

    x_dtype: str
    w_dtype: str
    sparsity: str
    bias: bool
    activation: str
    residual: bool
    x_scale: str
    w_scale: str
    out_dtype: str
    fast_accum: bool
    allow_tf32: bool
    lifted: bool
    prepacked: bool
    low_bit: LowBitFormat | None  # which is expanded to `w_dtype`
    ggml: Format | None  # likewise
    # Only a declared operator has these: its own epilogue, and perhaps w's rows in two tensors.
    declared: Epilogue | None = None
    w_parts: int = 1
    stack: tuple[int, ...] = ()  # the rows of each tensor, if w is several, one below the other
    norm: InputNorm | None = None

    @property
    def w_names(self) -> tuple[str, ...]:
        """With two parts, w's even rows are those of the first, and its odd rows the second's."""
        return stacked_names("w", self.stack) if self.stack else ("w", "w_odd")[: self.w_parts]

    @property
    def sparse(self) -> bool:
        return self.sparsity != DENSE

    @property
    def expanded(self) -> Expanded | None:
        return self.low_bit or self.ggml

    @property
    def in_blocks(self) -> bool:
        """Whether w is [blocks of rows, steps of K, ...], in bytes or in ggml's words."""
        return self.sparse or bool(self.expanded)

    @property
    def stored_dtype(self) -> str:
        """The type of the tensor that holds w."""
        return "int32" if self.ggml else "int8" if self.in_blocks else self.w_dtype

    @property
    def packed(self) -> bool:
        """Whether w is anything but a plain matrix."""
        return self.in_blocks or self.prepacked

    @property
    def pattern(self) -> Pattern:
        return PATTERNS[self.sparsity]

    @property
    def lifts(self) -> bool:
        """Whether x has yet to be lifted."""
        return self.sparse and self.pattern.slides and not self.lifted

    @property
    def bias_dtype(self) -> str:
        return self.out_dtype if self.x_dtype in LOW_PRECISION else self.x_dtype

    @property
    def blocked(self) -> bool:
        return self.w_scale == "block"

    @property
    def acc_dtype(self) -> str:
        """The accumulators' type, as TVM spells it."""
        return "int32" if self.x_dtype == self.w_dtype == "int8" else "float32"

    def scales_result(self, operand: str) -> bool:
        """Whether `x` or `w` has a scale that can wait for the epilogue."""
        return getattr(self, f"{operand}_scale") in ("tensor", "row")


def stacked_names(name: str, stack: Sequence[int]) -> tuple[str, ...]:
    """The tensors that an operand for each row of w comes in."""
    return name, *(f"{name}_{at}" for at in range(1, len(stack)))


def spec_of(workload: Workload) -> GemmSpec:
    return spec_for(workload.dtype, workload.sparsity, workload.settings)


@lru_cache(1024)
def spec_for(
    dtype: str, sparsity: str = DENSE, settings: tuple[tuple[str, OptionValue], ...] = ()
) -> GemmSpec:
    values = defaults_of(OPTIONS)
    values |= type_defaults(dtype) | dict(settings)
    codes, *grouping = map(values.pop, LOW_BIT_OPTIONS)
    low_bit = LowBitFormat(codes, dtype, *grouping) if codes in CODE_BITS else None
    return GemmSpec(dtype, dtype, sparsity, low_bit=low_bit, ggml=FORMATS.get(codes), **values)


def reconcile(dtype: str, sparsity: str, given: Options) -> dict[str, OptionValue]:
    """Add what the given options imply, drop what has no effect, and refuse what conflicts."""
    options = dict(given)
    exact = options.get("out_dtype") == "int32"
    if exact or "block" in (options.get("x_scale"), options.get("w_scale")):
        options = dict.fromkeys(("x_scale", "w_scale"), "none" if exact else "block") | options
    if options.get("w_dtype") in FP4_GROUPS:
        options.setdefault("group_size", FP4_GROUPS[str(options["w_dtype"])])
    spec = spec_for(dtype, sparsity, tuple(options.items()))
    if spec.expanded and spec.sparse:
        raise ValueError(f"a w in {options['w_dtype']} for an x of floats cannot be sparse")
    if spec.ggml and dtype not in FLOATS:
        raise ValueError(f"{spec.ggml.name} weights are for {', '.join(FLOATS)}, not {dtype}")
    if not spec.low_bit:
        options.pop("group_size", None)
        options.pop("zero_points", None)
    layouts = {spec.x_scale, spec.w_scale}
    if dtype not in LOW_PRECISION and layouts != {"none"}:
        raise ValueError(f"x_scale and w_scale are for {', '.join(LOW_PRECISION)}, not {dtype}")
    if "block" in layouts and (dtype != "fp8" or len(layouts) > 1):
        raise ValueError(
            f"block scales are for fp8, on both operands; here {dtype} has"
            f" x_scale={spec.x_scale} and w_scale={spec.w_scale}"
        )
    if dtype != "fp8" or spec.blocked:
        options.pop("fast_accum", None)
    if not (spec.sparse and spec.pattern.slides):
        options.pop("lifted", None)
    elif spec.lifted and spec.blocked:
        raise ValueError("block scales are for an x that is not lifted")
    if spec.in_blocks:
        options.pop("prepacked", None)
    if dtype != "fp32":
        options.pop("allow_tf32", None)
    return options


def mnk(workload: Workload) -> tuple[int, int, int]:
    """A GEMM workload's sizes."""
    (_, m), (_, n), (_, k) = workload.sizes
    return m, n, k


def x_columns(workload: Workload) -> int:
    """Count the values in a row of x."""
    k, spec = mnk(workload)[2], spec_of(workload)
    return spec.pattern.lifted_k(k, spec.x_dtype) if spec.lifted else k
