"""Paged attention against vLLM's FlashAttention-3 or FlashMLA, and FlashInfer. Install both.

Their schedulers' metadata is made beforehand, as an engine makes it once for all layers.
"""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from tools.benchmark import flashinfer_peers, winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.measure.timing import Launch
from tuner.ops import Workload, get_operator
from tuner.ops.attention.paged import is_latent
from tuner.search.session import Session


def _flash(workload: Workload, given: dict[str, Any]) -> Launch:
    """With an fp8 cache, it is given q in fp8 too."""
    flash = import_module("vllm.vllm_flash_attn.flash_attn_interface")
    (batch, _, heads, kv_heads, _, _, dim), lens = workload.shape.values(), given["kv_lens"]
    q, page = given["q"].to(given["k_cache"].dtype), given["k_cache"].shape[1]
    starts = given.get("q_starts", torch.arange(batch + 1, dtype=lens.dtype, device=lens.device))
    queries, keys = int(starts.diff().max()), int(lens.max())
    window = int(workload.options.get("window", 0))
    mask = {"causal": True, "window_size": (window - 1, 0) if window else (-1, -1)}
    metadata = flash.get_scheduler_metadata(
        batch, queries, keys, heads, kv_heads, dim, lens, q.dtype, cu_seqlens_q=starts,
        page_size=page, **mask,
    )  # fmt: skip
    scales = {
        f"{name}_descale": given[f"{name}_scale"].expand(batch, kv_heads)
        for name in "kv"
        if f"{name}_scale" in given
    }
    attend = partial(
        flash.flash_attn_varlen_func, max_seqlen_q=queries, cu_seqlens_q=starts, max_seqlen_k=keys,
        seqused_k=lens, block_table=given["block_table"].clamp(max=workload.shape["pages"] - 1),
        scheduler_metadata=metadata, s_aux=given.get("sinks"), fa_version=3, **mask, **scales,
    )  # fmt: skip
    return lambda own: attend(q, *own[1:3], out=own[-1])


def _flash_mla(workload: Workload, given: dict[str, Any]) -> Launch:
    """Its first call, which is not timed, makes the metadata."""
    mla = import_module("vllm.third_party.flashmla.flash_mla_interface")
    table = given["block_table"].clamp(max=workload.shape["pages"] - 1)
    rest = table, given["kv_lens"], given["v_cache"].shape[3], *mla.get_mla_metadata()
    q = given["q"][:, None]
    return lambda own: mla.flash_mla_with_kvcache(q, own[1], *rest, out=own[-1][:, None])


def _peers(workload: Workload, given: dict[str, Any]) -> dict[str, Launch]:
    if is_latent(workload):
        return {"FlashMLA": _flash_mla(workload, given)}
    return {"FlashAttention-3": _flash(workload, given), **flashinfer_peers.peers(given)}


def _race(session: Session, workload: Workload) -> Result:
    data = Operands(workload, session.device, 0)
    kernels = winners.checked(session, data, {}, LATE)
    given = get_operator(workload.op).named(workload, data.arguments[:-1])
    return winners.race(session, data, winners.launches(kernels), _peers(workload, given))


tune = partial(winners.tune, _race, "cuda")
