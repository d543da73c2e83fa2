"""The benchmark suites: those written here, and one for each operator's default workloads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tuner.ops import OPERATORS, Workload, get_operator
from tuner.ops.weights.sparse.patterns import DENSE

# (N, K) of the qkv, o, gate+up and down projections.
LAYERS = {
    "llama3.2-1b": ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),
    "llama3.2-3b": ((5120, 3072), (3072, 3072), (16384, 3072), (3072, 8192)),
    "qwen2.5-7b": ((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    "qwen2.5-14b": ((7168, 5120), (5120, 5120), (27648, 5120), (5120, 13824)),
}
_SIZES = [2**power for power in range(6, 15)]
_ROWS = [1, 16, *_SIZES]
_ALL_LAYERS = [layer for layers in LAYERS.values() for layer in layers]
_GEMMS = [*((m, n, k) for m in _ROWS for n, k in _ALL_LAYERS), *((s, s, s) for s in _SIZES)]
_MID_ROWS = [
    (m, n, k)
    for m in (136, 192, 256, 320, 384, 512, 640, 768, 1000)
    for n, k in ((6144, 4096), (19456, 2560), (4096, 14336), (2560, 4096))
]
_LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_QUANTIZED = [
    (m, n, k)
    for m in (1, 16, 32, 64, 128, 256, 1024, 4096)
    for n, k in (*_LLAMA_8B, *LAYERS["qwen2.5-7b"])
]
_LLAMA_MLP = [shape for shape in _QUANTIZED if shape[1:] in _LLAMA_8B[2:]]
_BLOCKED = [*_QUANTIZED, (384, 4096, 14336), (3072, 4096, 14336)]
_SPARSE = [(m, n, k) for m in _SIZES for n, k in _ALL_LAYERS]
_OLDER = [(m, n, k) for m in (16, 128, 1024, 4096) for n, k in _LLAMA_8B]
_OLDER_INT4 = [shape for shape in _QUANTIZED if shape[1:] in _LLAMA_8B]
_GATING = [(tokens, 128, 8) for tokens in (1, 4, 64, 512, 4096, 32768)]
_MATRICES = [*((m, 4096) for m in (1, 64, 1024, 16384)), (16384, 128), (64, 50257), (64, 262144)]
_COSINES = [
    (1, 100_000, 384, 10), (16, 100_000, 384, 10), (1200, 1024, 128, 10), (1200, 1024, 128, 100),
    (1000, 100_000, 128, 10), (5000, 5000, 512, 10), (5000, 5000, 512, 100),
    (16384, 16384, 1024, 10), (10_000, 1_000_000, 128, 10),
]  # fmt: skip
_PREFILLS = [
    (16384 // tokens, 32, 8, tokens, tokens, dim)
    for tokens in (1024, 2048, 4096, 8192, 16384)
    for dim in (64, 128)
]
_DECODES = [
    (batch, 32, 8, 1, keys, 128) for batch in (1, 4, 8, 32) for keys in (1024, 4096, 8192, 32768)
]
# The heads of Llama-3-8B, Qwen2.5-7B and gpt-oss, and the sequences, tokens and pages of batches.
_PAGED_HEADS = {"llama": (32, 8, 128), "qwen": (28, 4, 128), "gpt-oss": (64, 8, 64)}
_PAGED_DECODES = [(1, 1, 2048), (8, 8, 4096), (64, 64, 16384), (256, 256, 32768)]
_MIXED = {"causal": True, "q_starts": True}
_PAGED: dict[str, tuple[Sequence[tuple[int, int, int]], Mapping[str, object]]] = {
    "decode": (_PAGED_DECODES, {}),
    "decode-fp8": (_PAGED_DECODES, {"kv_dtype": "fp8", "k_scale": "tensor", "v_scale": "tensor"}),
    "mixed": ([(8, 512, 2048), (64, 2048, 16384), (256, 8192, 32768)], _MIXED),
    "prefill": ([(4, 4096, 256), (2, 32768, 2048), (16, 16384, 1024), (64, 16384, 1024)], _MIXED),
}
_EVEN_BATCHES = {  # sequences, and each one's queries and keys
    "decode": [(1, 1, 32768), (8, 1, 8192), (64, 1, 4096), (256, 1, 2048)],
    "prefill": [(16, 1024, 1024), (4, 4096, 4096), (1, 16384, 16384)],
}
# DeepSeek-V3's heads, whole and on one of eight ranks. FlashMLA takes only pages of 64.
_MLA_DECODES = [
    (batch, tokens, heads, 1, pages // 4, 32768, 576)
    for heads in (16, 128)
    for batch, tokens, pages in _PAGED_DECODES
]
_ONE_HEAD = [(1, 1, 1, tokens, tokens, 128) for tokens in (1024, 8192)]
_VECTORS = [(4**power,) for power in range(6, 14)]
# Widths that are no multiple of a vector.
_RAGGED_MATRICES = [(1, 4095), (64, 4095), (16384, 4095), (16384, 100), (64, 50257), (2048, 50257)]
_RAGGED_VECTORS = [(4**power - 1,) for power in (6, 9, 11, 13)]
_CPU_MATRICES = [(m, 4096) for m in (1, 16, 256, 4096)]
_GEMVS = [(m, n, 4096) for m in (1, 4, 16) for n in (4096, 14336)]
_CPU_GEMMS = [(1, 4096, 4096), (128, 4096, 4096), (1024, 1024, 1024), (2048, 2048, 2048)]
_EXPERTS = [(tokens, 128, 8, 2048, 768) for tokens in (1, 16, 256)]  # Qwen3-30B-A3B's
_TOKENS = (1, 4, 16, 64, 256, 2048, 4096, 8192)
# Qwen3-30B-A3B's layer, Mixtral-8x7B's, and one of eight tensor-parallel ranks of DeepSeek-V3's.
_EXPERT_LAYERS = ((128, 8, 2048, 768), (8, 2, 4096, 14336), (256, 8, 7168, 256))
_GPU_EXPERTS = [(tokens, *layer) for layer in _EXPERT_LAYERS for tokens in _TOKENS]
_GPT_OSS = [(tokens, 32, 4, 2880, 2880) for tokens in _TOKENS]
_CLAMPED = {"activation": "swiglu_oai", "limit": 7, "bias": True, "interleaved": True}
_OF_MATRICES = ("rms_norm", "layer_norm", "softmax", "swiglu")
_OF_VECTORS = ("silu", "gelu", "add", "axpy", "dot")
_ACTIVATIONS = [(m, k) for m in _ROWS for k in sorted({k for _, k in _ALL_LAYERS})]


@dataclass(frozen=True)
class Suite:
    op: str
    dtype: str
    shapes: Sequence[tuple[int, ...]]
    options: Mapping[str, object] = field(default_factory=dict)
    note: str = ""  # what a reader of its page must know of the peer
    peer: str | None = None  # the only vendor whose rows count in the summary
    sparsity: str = DENSE
    race: str | None = None  # the module that times it, if its peer is no template
    ampere: bool = False  # whether it is for the templates of sm_80

    def workloads(self) -> list[Workload]:
        op = get_operator(self.op)
        described = self.dtype, self.options, self.sparsity
        return list(dict.fromkeys(op.workload(shape, *described) for shape in self.shapes))


_BLOCK = "cuBLASLt's block-scaled mode needs M to be a multiple of 4. Other rows have no rival."
_FP4 = "No library multiplies fp4 on Hopper, so there is no rival."
_QUANTIZE = """torch has no kernel for this, so there is no rival. The roofline assumes that x comes
from memory, and an x that stays in L2 can pass it."""
_ACCURATE = """Generated kernels move their sums to fp32 after every 128 products. cuSPARSELt
cannot, so it is less accurate here; sparse-fp8-fast compares like with like."""
_PIPELINE = """Times run from bf16 activations to a bf16 result. The vendor's side is a compiled
quantise-and-lift, cuSPARSELt's best algorithm and a compiled rescale. The roofline is the
GEMM's alone."""
_CACHED = """The vendor is the faster of eager torch and `torch.compile`. The roofline assumes that
operands come from memory, and those that stay in L2 can pass it."""
_INT4 = """The vendor is torch's int4 kernel on five bits a weight, whatever our format. For the
wider formats, the roofline says more than the speed-up."""
_MARLIN = "The vendor is the faster of Marlin and Machete. Their groups have 128 weights."
_INT32 = {"out_dtype": "int32"}
_UNSCALED = {"x_scale": "none", "w_scale": "none"}  # cuSPARSELt fuses no fp8 scales on Hopper


def _sparse(dtype: str, options: Mapping[str, object], note: str = "") -> Suite:
    return Suite("gemm", dtype, _SPARSE, options, note, "cusparselt", "2:4")


_AMPERE = {
    "bf16": Suite("gemm", "bf16", _OLDER, race="triton_matmul"),
    "int8": Suite("gemm", "int8", _OLDER, _INT32, race="triton_matmul"),
    "int4": Suite("gemm", "int4", _OLDER_INT4, race="marlin:without_machete"),
    "sparse-bf16": Suite("gemm", "bf16", _OLDER[8:], sparsity="2:4", race="own_dense"),
    "sparse-int8": Suite("gemm", "int8", _OLDER[8:], _INT32, sparsity="2:4", race="own_dense"),
    "prefill": Suite("attention", "bf16", _PREFILLS, race="flash2"),
    "prefill-causal": Suite("attention", "bf16", _PREFILLS, {"causal": True}, race="flash2"),
    "decode": Suite("attention", "bf16", _DECODES, race="flash2"),
}
# fp8's scales are per tensor and int8's result is int32, because cuBLASLt is strongest there.
SUITES = {
    "gemm-bf16": Suite("gemm", "bf16", _GEMMS),
    "gemm-mid-rows": Suite("gemm", "bf16", _MID_ROWS),
    "gemm-fp8": Suite("gemm", "fp8", _GEMMS, {"x_scale": "tensor", "w_scale": "tensor"}),
    "gemm-fp8-row": Suite("gemm", "fp8", _GEMMS),
    "gemm-fp8-block": Suite("gemm", "fp8", _GEMMS, {"x_scale": "block"}, _BLOCK, "cublaslt"),
    "gemm-int8": Suite("gemm", "int8", _GEMMS, _INT32),
    "gemm-fp4": Suite("gemm", "fp4", _GEMMS, note=_FP4),
    "gemm-int4": Suite("gemm", "int4", _QUANTIZED, note=_MARLIN, race="marlin"),
    "gemm-int4-humming": Suite("gemm", "int4", _LLAMA_MLP, race="humming"),
    "gemm-q4-k": Suite("gemm", "bf16", _QUANTIZED, {"w_dtype": "q4_k"}, _MARLIN, race="marlin"),
    "gemm-fp8-deepgemm": Suite("gemm", "fp8", _BLOCKED, {"x_scale": "block"}, race="deepgemm"),
    "sparse-bf16": _sparse("bf16", {}),
    "sparse-fp8": _sparse("fp8", _UNSCALED, _ACCURATE),
    "sparse-fp8-fast": _sparse("fp8", {**_UNSCALED, "fast_accum": True}),
    "sparse-int8": _sparse("int8", _INT32),
    **{
        f"sliding-{dtype}-{pattern.replace(':', '-')}": Suite(
            "gemm", dtype, _SPARSE, {"lifted": True}, _PIPELINE, "cusparselt", pattern, "pipelines"
        )
        for dtype in ("fp8", "int8")
        for pattern in ("4:6", "6:8", "14:16")
    },
    "prefill": Suite("attention", "bf16", _PREFILLS),
    "prefill-causal": Suite("attention", "bf16", _PREFILLS, {"causal": True}),
    "one-head": Suite("attention", "bf16", _ONE_HEAD),
    "decode": Suite("attention", "bf16", _DECODES),
    **{
        f"paged-{kind}-{model}": Suite(
            "paged_attention",
            "bf16",
            [(batch, tokens, heads, kv_heads, pages, 32768, dim) for batch, tokens, pages in sizes],
            {**options, "sinks": model == "gpt-oss"},
            race="vllm_attention",
        )
        for kind, (sizes, options) in _PAGED.items()
        for model, (heads, kv_heads, dim) in _PAGED_HEADS.items()
    },
    **{
        f"paged-contiguous-{kind}": Suite(
            "paged_attention",
            "bf16",
            [(n, n * queries, 32, 8, n * keys // 16, 32768, 128) for n, queries, keys in sizes],
            _PAGED[kind][1],
            race="contiguous",
        )
        for kind, sizes in _EVEN_BATCHES.items()
    },
    "paged-mla": Suite(
        "paged_attention", "bf16", _MLA_DECODES, {"v_dim": 512, "page": 64}, race="vllm_attention"
    ),
    "cpu-attention": Suite("attention", "fp32", [*_ONE_HEAD, (1, 32, 8, 1, 2048, 128)]),
    "gating": Suite("topk_gating", "fp16", _GATING, race="usual"),
    "cosine-topk": Suite("cosine_topk", "fp32", _COSINES, race="usual"),
    "cpu-cosine-topk": Suite("cosine_topk", "fp32", _COSINES[:6], race="usual"),
    "cpu-gating": Suite(
        "topk_gating", "fp32", [(m * k // 128, 128, 8) for m, k in _CPU_MATRICES], race="usual"
    ),
    **{
        name.replace("_", "-"): Suite(name, "bf16", _MATRICES, note=_CACHED, race="usual")
        for name in _OF_MATRICES
    },
    **{name: Suite(name, "bf16", _VECTORS, note=_CACHED, race="usual") for name in _OF_VECTORS},
    **{
        f"ragged-{name.replace('_', '-')}": Suite(name, "bf16", shapes, note=_CACHED, race="usual")
        for names, shapes in ((_OF_MATRICES, _RAGGED_MATRICES), (_OF_VECTORS[:4], _RAGGED_VECTORS))
        for name in names
    },
    **{
        f"cpu-{name.replace('_', '-')}": Suite(name, "fp32", _CPU_MATRICES) for name in _OF_MATRICES
    },
    **{
        f"cpu-{name}": Suite(name, "fp32", [(m * k,) for m, k in _CPU_MATRICES])
        for name in _OF_VECTORS
    },
    **{
        f"{prefix}quant-{name.replace('_', '-')}": Suite(
            "quant_gemv", dtype, shapes, {"w_dtype": name}, note, race=race
        )
        for prefix, dtype, shapes, note, race in (
            ("", "bf16", _GEMVS, _INT4, "int4"),
            ("cpu-", "fp32", _GEMVS, "", "ggml"),
        )
        for name in ("q4_k", "q6_k", "q8_0")
    },
    **{
        f"cpu-gemm-{dtype}{'-prepacked' * prepacked}": Suite(
            "gemm", dtype, _CPU_GEMMS, {"prepacked": prepacked, **options}, race="blas"
        )
        for dtype, options in (("fp32", {}), ("bf16", {}), ("int8", _INT32))
        for prepacked in (False, True)
    },
    **{
        f"cpu-moe-{dtype}": Suite("moe", dtype, _EXPERTS, race="experts")
        for dtype in ("bf16", "fp32")
    },
    **{
        f"moe-{name}": Suite("moe", dtype, shapes, options, race="vllm_experts")
        for name, dtype, shapes, options in (
            ("bf16", "bf16", _GPU_EXPERTS, {}),
            ("fp8-block", "bf16", _GPU_EXPERTS, {"w_dtype": "fp8", "w_scale": "block"}),
            ("int4", "int4", _GPU_EXPERTS, {}),
            ("gpt-oss-bf16", "bf16", _GPT_OSS, _CLAMPED),
            ("gpt-oss-mxfp4", "mxfp4", _GPT_OSS, _CLAMPED),
        )
    },
    **{f"ampere-{name}": replace(suite, ampere=True) for name, suite in _AMPERE.items()},
    "quantize-rows": Suite("quantize_rows", "bf16", _ACTIVATIONS, note=_QUANTIZE),
    **{
        f"{'cpu-' * (target == 'cpu')}{name.replace('_', '-')}-defaults": Suite(
            name, defaults.dtype, defaults.shapes
        )
        for name, op in OPERATORS.items()
        for target, defaults in op.defaults.items()
    },
}
