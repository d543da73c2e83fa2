"""Every form of call of every operator."""

import torch

import tuner
from tuner.ops import OPERATORS

FP8 = torch.float8_e4m3fn


def calls(device):
    """For each form of call: a function of x [2, rows, 256], over weights that are made once."""
    w, row = torch.randn(32, 256, device=device).bfloat16() / 16, torch.randn(256, device=device)
    row, (codes, scales) = row.bfloat16(), tuner.quantize_rows(w, FP8)
    sparse, packed = tuner.sparsify(w, "6:8", prune=True), tuner.prepack(w)
    quantised, lens = tuner.quantize(w, "q4_k"), torch.tensor([3, 5], device=device)
    cache = w.view(2, 8, 4, 2, 64) * 16

    def narrow(x):
        xq, x_scale = tuner.quantize_rows(x, FP8)
        return tuner.gemm(xq, codes, x_scale=x_scale, w_scale=scales, out_dtype=torch.float16)

    def attention(x, **masks):
        q = x.unflatten(-1, (4, 64)).transpose(1, 2)
        return tuner.attention(q, q[:, :2], q[:, 2:], **masks)

    def paged(x):
        q, table = x.view(-1, 4, 64), torch.tensor([[2, 0], [1, 2]], device=device)
        return tuner.paged_attention(
            q, *cache[:, :3], table, lens, torch.tensor([0, 1, 9], device=device), softcap=2.0
        )

    def appended(x):
        k, v = x.view(-1, 2, 2, 64).unbind(1)
        caches = [x.new_zeros(8, 4, 2, 64) for _ in "kv"]
        tuner.append_kv(k, v, *caches, torch.arange(len(k), device=device) - 1)
        return caches

    return {
        "paged_attention": paged,
        "append_kv": appended,
        "gemm": lambda x: tuner.gemm(x, w, row[:32], activation="relu"),
        "gemm fp8": narrow,
        "gemm fused": lambda x: tuner.gemm(x, w, activation="swiglu", residual=x[..., :16]),
        "gemm sparse": lambda x: tuner.gemm(x, sparse),
        "gemm prepacked": lambda x: tuner.gemm(x, packed),
        "quantize_rows": lambda x: tuner.quantize_rows(x, "int8", scale=0.05),
        "quantize_rows groups": lambda x: tuner.quantize_rows(x, FP8, 128)[1],
        "quant_gemv": lambda x: tuner.quant_gemv(x, quantised),
        "dequantize": lambda x: tuner.dequantize(quantised, x.dtype),
        "attention": lambda x: attention(x, causal=True),
        "attention masked": lambda x: attention(x, causal=True, kv_lens=lens, window=4),
        "topk_gating": lambda x: tuner.topk_gating(x, 4, renormalize=True),
        "topk_gating groups": lambda x: tuner.topk_gating(
            x, 4, scoring="sigmoid", bias=row, groups=8, top_groups=2, scale=2.5
        ),
        "grouped_gemm": lambda x: tuner.grouped_gemm(x.flatten(0, 1), w.view(2, 16, 256), lens),
        "moe": lambda x: tuner.moe(
            x, w.view(2, 16, 256), w[:16].view(2, 256, 8), x[..., :2], (x[..., 2:4] > 0).int()
        ),
        "rms_norm": lambda x: tuner.rms_norm(x, row, 1e-5, weight_offset=1),
        "rms_norm residual": lambda x: tuner.rms_norm(x, None, residual=x),
        "layer_norm": lambda x: tuner.layer_norm(x, row, row),
        "rope": lambda x: tuner.rope(
            *x.unflatten(-1, (4, 64)).split(3, -2), x[..., :24], x[..., 8:32]
        ),
        "gated_gemm": lambda x: tuner.gated_gemm(x, w[:16], w[16:], "gelu"),
        "swiglu_quantize": lambda x: tuner.swiglu_quantize(*x.chunk(2, -1), "int8", 64),
        "rms_norm_quantize": lambda x: tuner.rms_norm_quantize(x, row, dtype="int8", residual=x),
        "softmax": lambda x: tuner.softmax(x.transpose(0, 1)),
        "silu": lambda x: tuner.silu(x.transpose(1, 2)),
        "gelu": lambda x: tuner.gelu(x, "tanh"),
        "swiglu": lambda x: tuner.swiglu(*x.chunk(2, -1)),
        "add": lambda x: tuner.add(x, x, out=torch.empty_like(x)),
        "axpy": lambda x: tuner.axpy(2, x, x),
        "dot": lambda x: tuner.dot(x.flatten(), x.flatten()),
        "cosine_topk": lambda x: tuner.cosine_topk(x, w, 3),
    }


FORMS = [
    *(name for name, op in OPERATORS.items() if op.has_function),
    "gemm fp8", "gemm fused", "gemm sparse", "gemm prepacked",
    "quantize_rows groups", "attention masked", "rms_norm residual", "topk_gating groups",
]  # fmt: skip


def activations(rows, device):
    return torch.randn(2, rows, 256, device=device).bfloat16()
