"""The baselines are right, are the calls that they claim to be, and are named as rivals."""

import pytest
import torch

from tests.helpers import A100, H100
from tuner.candidates import Candidate
from tuner.measure import tasks
from tuner.measure.results import Built, WrongResultError
from tuner.ops import get_operator
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules import GENERATED, TEMPLATES, baselines_of, plain_template
from tuner.schedules.device import Device, find_device
from tuner.schedules.knobs import Config
from tuner.schedules.vendor.rivals import RULES, rival_name

CPU = Device("cpu", "a CPU", "x86_64+avx2", 2)
MASKED = [
    "attention 2x8x2x1x512x64 bf16 causal=1 kv_lens=1",
    "attention 1x8x2x1x512x64 bf16 causal=1 kv_lens=1 kv_starts=1",
    "attention 3x8x2x37x101x64 fp16 causal=1 kv_lens=1 kv_starts=1",
    "attention 2x4x4x40x64x128 bf16 kv_lens=1",
    "attention 2x4x2x64x64x32 fp32 causal=1 window=9",
    "attention 1x4x2x16x200x64 bf16 causal=1",
    "attention 1x4x1x4x2x64 bf16 causal=1",
    "attention 4x8x2x1x1x128 bf16 causal=1 kv_lens=1 kv_starts=1",
]
OTHERS = [
    "attention 1x4x2x5x33x20 bf16 window=3",
    "attention 2x4x2x9x33x64 bf16 causal=1 key_mask=1",
    "gemm 5x130x256 bf16 6:8 bias=1",
    "gemm 32x64x128 fp16 2:4 activation=gelu bias=1",
    "gemm 32x64x128 fp32 activation=silu",
    "topk_gating 70x128x8 fp16",
    "topk_gating 70x20x3 bf16 renormalize=1",
    "cosine_topk 70x300x32x10 fp32",
    "cosine_topk 70x12x32x12 bf16",
    "cosine_topk 70x300x32x10 fp16",
]
ON_A_CPU = [
    "gemm 3x37x50 fp32 prepacked=1",
    "softmax 5x100 bf16",
    "layer_norm 5x100 fp32",
    "layer_norm 5x100 fp16 weight=0",
    "rms_norm 5x100 bf16 residual=1",
    "rms_norm 5x100 fp32 weight=0",
]
ON_A_GPU = [
    "attention 2x8x2x64x64x64 fp32 causal=1",
    "attention 1x4x2x16x40x320 bf16",
    "gemm 32x64x128 int8 4:6 out_dtype=int32",
    "gemm 32x64x128 fp8 2:4",
]


def named(text):
    op, shape, dtype, *words = text.split()
    options = parse_pairs([word for word in words if "=" in word], "option")
    return get_operator(op).workload(shape, dtype, options, *(w for w in words if "=" not in w))


def prepared(text, target):
    """A workload's baselines, with its operands made."""
    workload, device = named(text), find_device(target)
    tasks.prepare(workload, device, seed=0)
    (template,) = baselines_of(workload.op)
    configs = template.configs(workload, device)
    assert configs
    return [Built(Candidate(template, config), None) for config in configs]


@pytest.mark.parametrize(
    ("text", "target"),
    [
        *((text, "cpu") for text in (*MASKED, *OTHERS, *ON_A_CPU)),
        *(pytest.param(t, "cuda", marks=pytest.mark.gpu) for t in (*MASKED, *OTHERS, *ON_A_GPU)),
    ],
)
def test_every_form_is_right_and_can_be_timed(text, target):
    forms = prepared(text, target)
    for built in forms:
        tasks.verify(built)
    assert all(timing.latency_us > 0 for timing in tasks.time_together(forms, 0, 0))


@pytest.mark.parametrize("text", MASKED)
def test_attention_is_one_fused_call_once_its_mask_is_built(text, target):
    for built in prepared(text, target):
        data, (template, config) = tasks._current(), vars(built.candidate).values()
        call = template.timed(config, data.workload, data.device)
        call(*data.arguments)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call(*data.arguments)
        names = [event.name for event in profile.events()]
        (kernel,) = (name for name in names if name.startswith("aten::_scaled_dot_product"))
        assert "math" not in kernel and "aten::arange" not in names


def test_one_sequence_is_decoded_without_a_mask(monkeypatch):
    given = []
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention",
        lambda *tensors, **_: given.append(tensors),
    )
    built, *_ = prepared("attention 1x8x2x1x512x64 bf16 causal=1 kv_lens=1", "cpu")
    data, (template, config) = tasks._current(), vars(built.candidate).values()
    template.timed(config, data.workload, data.device)(*data.arguments)
    ((_, k, _, mask),) = given
    assert mask is None and k.shape[2] == int(data.arguments[4])
    assert rival_name("torch", template.name, data.workload, data.device) == "SDPA"


@pytest.mark.parametrize("text", ["topk_gating 70x128x8 fp16", "cosine_topk 70x300x32x10 bf16"])
def test_a_wrong_selection_does_not_pass(text, monkeypatch):
    (built,) = prepared(text, "cpu")
    name, topk = "tuner.schedules.vendor.baselines.rows.usual_", torch.Tensor.topk
    monkeypatch.setattr(f"{name}gating", lambda x, k, _: topk(x.float().softmax(-1), k, -1, False))
    monkeypatch.setattr(f"{name}cosine", lambda q, v, k: topk(1 - q @ v.T, k, -1, False))
    with pytest.raises(WrongResultError):
        tasks.verify(built)


def test_the_largest_masks_are_bounded():
    (template,) = baselines_of("attention")
    fits, too_big = (
        named(f"attention {b}x32x8x16384x16384x64 bf16 causal=1 kv_lens=1") for b in "18"
    )
    assert {config.kernel for config in template.configs(fits, H100)} == {"cudnn", "efficient"}
    assert template.configs(too_big, H100) == template.configs(fits, CPU) == []
    assert template.configs(named("attention 1x32x8x8192x8192x20 bf16"), H100) == []


def test_every_vendor_template_has_been_judged():
    assert RULES.keys() == {name for name, t in TEMPLATES.items() if t.backend != GENERATED}
    assert rival_name("mine", "my.gemm", named("gemm 8x8x8 bf16"), H100) == "mine"


@pytest.mark.parametrize(
    ("template", "text", "device", "name"),
    [
        ("torch_gemm", "gemm 64x64x64 bf16", CPU, "torch"),
        ("torch_gemm", "gemm 64x64x64 bf16 2:4", H100, None),
        ("torch_gemm", "gemm 64x64x64 fp32 prepacked=1", CPU, None),
        ("torch_gemm", "gemm 64x64x64 fp8", H100, "torch"),
        ("torch_gemm", "gemm 64x64x64 fp8", A100, None),
        ("torch_gemm", "gemm 64x128x128 fp8 x_scale=block", H100, None),
        ("torch_gemm", "gemm 64x64x64 fp4", H100, None),
        ("torch_gemm", "gemm 64x64x64 int8", H100, None),
        ("torch_gemm", "gemm 64x64x64 int8 out_dtype=int32", H100, "torch"),
        ("torch_gemm", "gemm 16x64x64 int8 out_dtype=int32", H100, None),
        ("torch_gemm", "gemm 64x64x64 int8 out_dtype=int32", CPU, None),
        ("onednn_gemm", "gemm 64x64x64 int8 out_dtype=int32", CPU, "oneDNN"),
        ("onednn_gemm", "gemm 64x64x64 int8", CPU, None),
        ("cusparselt", "gemm 64x64x128 bf16 2:4", H100, "cuSPARSELt"),
        ("cusparselt", "gemm 1x64x128 bf16 2:4", H100, None),
        ("cusparselt", "gemm 64x64x128 bf16 6:8", H100, None),
        ("cusparselt", "gemm 64x64x128 bf16 6:8 lifted=1", H100, "cuSPARSELt"),
        ("cusparselt", "gemm 64x64x128 fp8 2:4", H100, None),
        ("cusparselt", "gemm 64x64x128 int8 2:4 out_dtype=int32", H100, "cuSPARSELt"),
        ("torch_quant_gemv", "quant_gemv 1x64x256 fp32 w_dtype=q8_0", CPU, None),
        ("torch_softmax", "softmax 1x4096 fp32", CPU, None),
        ("torch_softmax", "softmax 4096x4096 fp32", CPU, "eager torch"),
    ],
)
def test_a_fallback_is_no_rival(template, text, device, name):
    assert rival_name("torch", f"vendor.{template}", named(text), device) == name


@pytest.mark.parametrize(
    "text",
    [
        *MASKED,
        "attention 1x4x2x16x16x64 bf16 causal=1",
        "attention 1x4x2x1x16x64 fp32 causal=1 window=16",
        "attention 1x4x2x8x16x20 fp16",
    ],
)
def test_torchs_attention_is_a_rival_exactly_where_it_calls_sdpa(text, target):
    workload, device, plain = named(text), find_device(target), plain_template("attention")
    tasks.prepare(workload, device, seed=0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        plain.bind(Config(), workload, device)(*tasks._current().arguments)
    is_called = any("scaled_dot_product" in event.name for event in profile.events())
    assert rival_name("torch", plain.name, workload, device) == ("SDPA" if is_called else None)
