"""A layer of experts against each of transformers' own implementations."""

from functools import partial

import torch
from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

from tools.benchmark import cpu_race
from tuner.measure.operands import Operands
from tuner.ops.core.operator import Tolerance

_MOST_COPIED = 1 << 31  # bytes; `batched_mm` copies an expert for each token and slot


def _peers(data: Operands) -> dict[str, cpu_race.Turn]:
    x, gate_up, _, weights, ids, _ = data.arguments
    _, count, k, hidden, inner = data.workload.shape.values()
    is_valid = (ids >= 0) & (ids < count)
    routing = ids.long().where(is_valid, 0), weights.where(is_valid, 0).to(x.dtype)
    config = qwen.Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=inner)
    config.num_experts, config.num_experts_per_tok = count, k
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)

    def run(name: str, at: int) -> object:
        config._experts_implementation = name
        module._parameters.update(gate_up_proj=data.rotation[at][1], down_proj=data.rotation[at][2])
        return module(x, *routing)

    is_small = ids.numel() * gate_up[0].nbytes <= _MOST_COPIED
    names = ["eager", "grouped_mm", *["batched_mm"] * is_small]
    return {f"transformers {name}": partial(run, name) for name in names}


tune = cpu_race.against(_peers, Tolerance(2**-5, 2**-5))
