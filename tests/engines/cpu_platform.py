"""Lets vLLM's wheel, whose kernels are all CUDA's, run its real engine on a CPU.

Only those kernels are replaced, by torch. Each first sleeps, so that ours win their races.
"""

import contextlib
import os
import time

import torch


def platform():
    return "tests.engines.cpu_classes.Platform"


def slowly(function):
    def run(*given, **named):
        if not torch.compiler.is_compiling():
            time.sleep(float(os.environ.get("STOCK_DELAY_S", 0.004)))
        return function(*given, **named)

    return run


@slowly
def flash_attn_varlen_func(q, k, v, out, cu_seqlens_q, seqused_k, block_table, **given):
    starts, window = cu_seqlens_q.tolist(), given["window_size"][0]
    for at, length in enumerate(seqused_k.tolist()):
        rows, pages = slice(*starts[at : at + 2]), block_table[at, : -(-length // k.shape[1])]
        keys, values = (own[pages].flatten(0, 1)[:length].float() for own in (k, v))
        behind = torch.arange(length - len(q[rows]), length)[:, None] - torch.arange(length)
        out[rows] = torch.nn.functional.scaled_dot_product_attention(
            *(own.transpose(0, 1) for own in (q[rows].float(), keys, values)),
            attn_mask=(behind >= 0) & ((behind <= window) | (window < 0)),
            scale=given["softmax_scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, *unused):
    (tokens,), page = (slots >= 0).nonzero(as_tuple=True), k_cache.shape[1]
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache[slots[tokens] // page, slots[tokens] % page] = new[tokens]


def slot_mapping(starts, positions, table, slots, page):
    counts = starts.diff().long()
    at, rows = positions[: counts.sum()], torch.arange(len(counts)).repeat_interleave(counts)
    slots[: len(at)] = table[rows, at // page] * page + at % page


@slowly
def topk_softmax(weights, ids, unused, logits, renormalize, *others, **named):
    scores, places = logits.float().softmax(-1).sort(descending=True, stable=True)
    scores, ids[:] = scores[:, : ids.shape[1]], places[:, : ids.shape[1]]
    weights[:] = scores / scores.sum(-1, keepdim=True) if renormalize else scores


@slowly
def experts(self, layer, x, topk_weights, topk_ids, **shared):
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (x @ first.T).chunk(2, -1)
        y += (topk_weights * (topk_ids == expert)).sum(1)[:, None] * (
            gate * gate.sigmoid() * up @ second.T
        )
    return y.to(x.dtype)


@slowly
def scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    y = a.float() @ b.float() * scale_a.view(-1, 1) * scale_b.view(1, -1)
    return (y if bias is None else y + bias).to(out_dtype)


def scaled_int8_quant(x, *given, symmetric):
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-9) / 127
    return (x / scale).round().to(torch.int8), scale, None


def install():
    """A general plug-in of its own."""
    from vllm import _custom_ops as ops
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.platforms import PlatformEnum
    from vllm.v1.attention.backends import flash_attn
    from vllm.v1.worker.cpu_worker import CPUWorker

    from tests.engines import cpu_classes

    CPUWorker._maybe_get_memory_pool_context = lambda self, tag: contextlib.nullcontext()
    FixFunctionalizationPass.__call__ = lambda self, graph: None  # it is for the CUDA kernels
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    ops.topk_softmax, ops.cutlass_scaled_mm = topk_softmax, scaled_mm
    ops.scaled_int8_quant = scaled_int8_quant
    flash_attn.flash_attn_varlen_func = flash_attn_varlen_func
    flash_attn.reshape_and_cache_flash = reshape_and_cache_flash
    flash_attn.get_flash_attn_version = lambda **given: 2
    torch.mm, torch.addmm = slowly(torch.mm), slowly(torch.addmm)
    UnquantizedFusedMoEMethod.forward_oot = experts
    UnquantizedFusedMoEMethod.is_monolithic = False
    for kind, kernel in cpu_classes.kernels().items():
        linear.register_linear_kernel(kernel, PlatformEnum.OOT, kind)
    if os.environ.get("TUNER_VLLM") == "1":  # the tests' short steps are padded as long ones are
        from tuner.integrations.vllm import steps

        steps._PADDED_TO, steps._PADDED_FROM = 8, 4
