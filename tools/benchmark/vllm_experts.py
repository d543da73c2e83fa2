"""A layer of experts against those of vLLM 0.26, which must be installed, and torch's.

Every side has the same uniform routing. Marlin's weights are random bits in its own layout.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure.operands import Operands
from tuner.measure.timing import Launch
from tuner.ops import Workload, get_operator
from tuner.ops.gemm.options import BLOCK
from tuner.ops.moe.options import ExpertsSpec
from tuner.schedules import plain_template
from tuner.search.session import Session

Given = Mapping[str, Tensor]
_PACKAGE = "vllm.model_executor.layers.fused_moe"
_MOE = get_operator("moe")


def _vllm(module: str) -> Any:
    return import_module(f"{_PACKAGE}.{module}")


def _activation(spec: ExpertsSpec) -> Any:
    return _vllm("activation").MoEActivation(spec.activation.replace("_", ""))


def _triton(given: Given, spec: ExpertsSpec) -> Launch:
    config, biases = None, (given.get("gate_up_bias"), given.get("down_bias"))
    if spec.scaled:
        scales = given["gate_up_scale"], given["down_scale"]
        config = _vllm("config").fp8_w8a8_moe_quant_config(*scales, block_shape=[BLOCK, BLOCK])
    elif spec.bias:
        config = _vllm("config").biased_moe_quant_config(*biases)
    layer = partial(_vllm("fused_moe").fused_experts, activation=_activation(spec))
    return lambda own: layer(*own[:5], quant_config=config)


def _as_on_h200(layer: Launch, workload: Workload, spec: ExpertsSpec) -> Launch | None:
    """vLLM ships no config of these layers for an H100, but those for an H200 may serve."""
    (tokens, experts, _, _, inner), triton = workload.shape.values(), _vllm("fused_moe")
    kind = ("fp8_w8a8", [BLOCK, BLOCK]) if spec.scaled else (None,)
    name = re.sub("NVIDIA[^,.]*", "NVIDIA_H200", triton.get_config_file_name(experts, inner, *kind))
    if not (path := Path(triton.__file__).with_name("configs") / name).exists():
        return None
    configs = json.loads(path.read_bytes())
    nearest = min(filter(str.isdigit, configs), key=lambda own: abs(int(own) - tokens))

    def launch(own: Sequence[Tensor]) -> object:
        with import_module(_PACKAGE).override_config(dict(configs[nearest])):
            return layer(own)

    return launch


def _marlin(data: Operands, given: Given, spec: ExpertsSpec) -> Launch:
    """gpt-oss's sizes are padded for it, as vLLM pads them."""
    _, experts, _, hidden, inner = data.workload.shape.values()
    hidden, inner, types = hidden + -hidden % 256, inner + -inner % 128, "vllm.scalar_type"
    x = torch.nn.functional.pad(given["x"], (0, hidden - given["x"].shape[1]))
    is_fp4 = spec.low_bit is not None and spec.low_bit.codes == "mxfp4"
    kind = getattr(import_module(types).scalar_types, "float4_e2m1f" if is_fp4 else "uint4b8")
    shapes, locks = (
        ((2 * inner, hidden), (hidden, inner)),
        given["ids"].new_zeros(4 * data.device.units),
    )
    biases = [x.new_zeros((experts, n)) if spec.bias else None for n, _ in shapes]

    def scales(n: int, k: int) -> Tensor:
        values = x.new_full((experts, k // (32 if is_fp4 else 128), n), 2.0**-7)
        return values.to(torch.float8_e8m0fnu) if is_fp4 else values

    def weights() -> list[Any]:
        words = (locks.new_empty((experts, k // 16, 2 * n)) for n, k in shapes)
        codes = [own.random_(-(2**31), 2**31) for own in words]
        return [*codes, *biases, *(scales(*shape) for shape in shapes)]

    copies = {id(own[1]): weights() for own in data.rotation}
    layer = _vllm("experts.marlin_moe").fused_marlin_moe
    options = {"activation": _activation(spec), "workspace": locks}
    return lambda own: layer(x, *copies[id(own[1])], *own[3:5], kind.id, **options)


def _deepgemm(given: Given) -> Launch:
    """Only its two products are timed, on rows that are already sorted, padded and quantised."""
    deep_gemm, ids = import_module("deep_gemm"), given["ids"].flatten()
    counts = ids.bincount(minlength=len(given["down"]))
    groups = torch.repeat_interleave(counts + -counts % BLOCK).int()

    def product(name: str) -> Callable[[Tensor], object]:
        _, n, k = given[name].shape
        x = torch.randn((len(groups), k), device=ids.device).to(given[name].dtype)
        ones = torch.ones((len(groups), k // BLOCK), device=ids.device)
        rows, y = (
            (x, deep_gemm.get_mn_major_tma_aligned_tensor(ones)),
            given["x"].new_empty((len(x), n)),
        )
        multiply = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
        return lambda w: multiply(rows, (w, given[f"{name}_scale"]), y, groups)

    first, second = product("gate_up"), product("down")
    return lambda own: (first(own[1]), second(own[2]))


def _peers(data: Operands, given: Given) -> Iterator[tuple[str, Launch]]:
    if (spec := ExpertsSpec.of(data.workload)).low_bit:
        yield "Marlin", _marlin(data, given, spec)
        return
    yield "fused_experts", (layer := _triton(given, spec))
    if tuned := _as_on_h200(layer, data.workload, spec):
        yield "fused_experts with an H200's config", tuned
    if spec.scaled:
        yield "DeepGEMM's products alone", _deepgemm(given)
    else:
        function = plain_template("moe").function(data.workload)
        others = [*map(given.get, _MOE.optional)]
        yield "torch's grouped_mm", lambda own: function(*own[:5], *others)


def _race(session: Session, workload: Workload) -> Result:
    data, (tokens, experts, k, *_) = Operands(workload, session.device, 0), workload.shape.values()
    kernels, given = (
        winners.checked(session, data, {}, LATE),
        _MOE.named(workload, data.arguments[:-1]),
    )
    chances = torch.rand((tokens, experts), generator=torch.Generator().manual_seed(0))
    given["ids"].copy_(chances.topk(k).indices)
    peers = dict(_peers(data, given))
    for peer in peers.values():
        peer(data.arguments)  # compiles
    return winners.race(session, data, winners.launches(kernels), peers)


tune = partial(winners.tune, _race, "cuda")
