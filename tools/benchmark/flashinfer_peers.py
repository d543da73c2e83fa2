"""FlashInfer's paged attention, as more peers. It compiles its kernels with nvcc.

Its plan is made beforehand. It is given neither sinks nor a cache's scales, so it does less work.
"""

from importlib import import_module
from typing import Any

import torch

from tuner.measure.timing import Launch

_WORKSPACE_BYTES = 512 << 20


def _planned(given: dict[str, Any], backend: str) -> Launch:
    flashinfer, q, lens = import_module("flashinfer"), given["q"], given["kv_lens"]
    (_, heads, dim), (_, page, kv_heads, _) = q.shape, given["k_cache"].shape
    counts, table = (lens + page - 1) // page, given["block_table"]
    pages = table[torch.arange(table.shape[1], device=q.device) < counts[:, None]]
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    layout = starts, pages, (lens - 1) % page + 1, heads, kv_heads, dim, page
    types = {"q_data_type": q.dtype, "kv_data_type": given["k_cache"].dtype}
    workspace = q.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    if "q_starts" in given:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend=backend)
        wrapper.plan(given["q_starts"], *layout, causal=True, **types)
    else:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend=backend
        )
        wrapper.plan(*layout, **types)
    return lambda own: wrapper.run(own[0], (own[1], own[2]), out=own[-1])


def peers(given: dict[str, Any]) -> dict[str, Launch]:
    """Its kernels for Hopper are for prompts, and do not split a long sequence's keys."""
    backends = ("fa2", "fa3") if "q_starts" in given else ("fa2",)
    return {f"FlashInfer's {backend}": _planned(given, backend) for backend in backends}
