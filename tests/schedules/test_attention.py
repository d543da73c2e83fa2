"""Attention's kernels on masks, layouts, large values and every kind of head."""

import random
from dataclasses import replace

import pytest
import torch

from tests.helpers import A100, H100, same_bits
from tests.schedules.kernel import Kernel
from tests.schedules.sample_configs import PAGED
from tests.schedules.samples import for_samples, sizes_for
from tests.schedules.test_kernels import check, raw, resized
from tuner.measure import tasks
from tuner.measure.operands import Operands, compare
from tuner.measure.results import Built
from tuner.ops import get_operator
from tuner.ops.attention.variant import is_plain
from tuner.schedules import GENERATED, TEMPLATES, templates_of
from tuner.schedules.device import Device, find_device
from tuner.search.space import candidates_of

ATTENTION = get_operator("attention")
AVX512 = Device("cpu", "server", "x86_64+avx+avx2+fma+avx512f", 64)
each_sample = for_samples(lambda _, workload: workload.op == "attention")
each_plain_sample = for_samples(lambda _, own: own.op == "attention" and is_plain(own))


def run(kernel, workload, target, change):
    """The result, checked against the reference once `change` has rewritten the arguments."""
    arguments = Operands(workload, find_device(target), seed=0).arguments
    given = ATTENTION.named(workload, arguments[:-1]) | {"out": arguments[-1]}
    change(given)
    *inputs, out = given.values()
    kernel.at(workload)(*inputs, out)
    compare("out", out, *ATTENTION.reference(workload, inputs), ATTENTION.tolerance(workload))
    return out


@each_sample
def test_padding_never_reaches_the_result(kernel, target, candidate, workload):
    ranges = [(0, 300), (130, 131), (200, 100), (-5, 999), (299, 300), (0, 0), (17, 256)]

    def change(given):
        for name in "kv":
            given[name].copy_(torch.randn(given[name].shape))
        for b, (start, length) in enumerate(ranges):
            for name, bound, padding in (
                ("kv_starts", start, slice(max(start, 0))),
                ("kv_lens", length, slice(length, None)),
            ):
                if name in given:
                    given[name][b] = bound
                    given["k"][b, :, padding], given["v"][b, :, padding] = torch.inf, torch.nan

    out = run(kernel, resized(workload, 7, 4, 1, 4, 300, 128), target, change)
    if "kv_lens" in workload.options:
        assert not out[5].any()


@each_plain_sample
def test_large_scores_match_float64(kernel, target, candidate, workload):
    """Scores are exact here, so that only softmax can go wrong."""

    def change(given):
        q, k = given["q"].zero_(), given["k"].zero_()
        big = 2.0 ** (15 if workload.dtype == "fp16" else 62)
        q[0, :, :, 0] = torch.tensor([big, -big, 3000, 1])[:, None]
        k[0, 0, :, 0] = torch.arange(400) % 7 - 8
        k[0, 0, 370:390:9, 0] = big

    run(kernel, resized(workload, 1, 4, 1, 3, 400, 128), target, change)


@each_plain_sample
def test_views_of_a_fused_projection_need_no_copy(kernel, target, candidate, workload):
    sized = resized(workload, 2, 8, 2, 70, 70, 128)

    def change(given):
        fused = torch.cat([given[name].transpose(1, 2) for name in ("q", "k", "v", "out")], 2)
        views = fused.transpose(1, 2).split([8, 2, 2, 8], 1)
        given |= dict(zip(("q", "k", "v", "out"), views, strict=True))
        for operand, view in zip(ATTENTION.inputs(sized), views[:3], strict=False):
            assert candidate.template.takes_layout(operand, view.stride(), 0)

    viewed = run(kernel, sized, target, change)
    assert same_bits(viewed, check(kernel, sized, target).arguments[-1])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [
        (7, 1, 20),
        *(
            pytest.param(*sizes, marks=pytest.mark.gpu)
            for sizes in ((2, 2, 64), (14, 2, 72), (4, 2, 256), (130, 1, 128), (2, 1, 576))
        ),
    ],
)
def test_configs_drawn_from_the_space(pool, target, heads, kv_heads, dim):
    device, draw = find_device(target), random.Random(dim)
    options = {"causal": True, "kv_lens": True}
    workload = ATTENTION.workload((2, heads, kv_heads, 150, 700, dim), "bf16", options)
    found = candidates_of(templates_of("attention", [GENERATED]), workload, device)
    drawn = draw.sample(found, 2 if target == "cpu" else 8)
    for candidate, library in [(c, pool.build(c, workload, device)) for c in drawn]:
        check(Kernel(candidate, workload, device, library.result()), workload, target)


@pytest.mark.parametrize("device", [H100, A100, AVX512], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1, 1, 8), (1, 32, 8, 1, 2**17, 128), (1, 8, 8, 2**17, 2**17, 256)]
)
def test_the_algorithms_compete_in_bounded_memory(shape, device):
    workload = ATTENTION.workload(shape, "bf16", {"causal": True})
    found = candidates_of(templates_of("attention", [GENERATED]), workload, device)
    forms = {candidate.template.name.split("attention_")[1] for candidate in found}
    assert forms >= {"online", *["full_row"] * (shape[3] == 1 and device != A100)}
    assert ("split_kv" in forms) == (device.target == "cuda" and shape[3] == 1)
    assert max(candidate.scratch_bytes(workload, device) or 0 for candidate in found) <= 2**29
    assert all(c.template.features(c.config, workload, device)["estimate_us"] > 0 for c in found)


def test_full_row_trades_synchronisations_for_traffic():
    workload = ATTENTION.workload((1, 1, 1, 128, 8192, 128), "bf16")
    online, full_row = (TEMPLATES[f"hopper.attention_{name}"] for name in ("online", "full_row"))
    config = online.config_type(2, 256, 3, 1, 1, False, False, True)
    counts = [template.counts(config, workload, H100) for template in (online, full_row)]
    assert [each.synchronisations for each in counts] == [32, 2]
    assert counts[0].traffic_bytes == ATTENTION.traffic(workload)
    assert counts[1].traffic_bytes - counts[0].traffic_bytes == 2 * 4 * 128 * 8192


@pytest.mark.parametrize(
    ("queries", "options", "fused"),
    [
        (70, {}, True),
        (90, {"causal": True}, True),
        (1, {"causal": True, "window": 90}, True),
        (70, {"causal": True}, False),
        (90, {"window": 9}, False),
        (90, {"kv_lens": True}, False),
    ],
)
def test_vendors_take_the_masks_that_they_have(target, queries, options, fused):
    workload, device = ATTENTION.workload((2, 8, 2, queries, 90, 64), "bf16", options), H100
    vendors = templates_of("attention", ["torch", "cudnn", "flash"])
    assert [vendor.applies(workload, device) for vendor in vendors] == [True, fused, fused]
    device = find_device(target)
    tasks.prepare(workload, device, seed=0)
    for candidate in candidates_of(vendors, workload, device):
        tasks.verify(Built(candidate, None))


@for_samples(lambda c, own: "attention" in own.op and c.template.name.startswith("hopper"))
def test_a_rows_bits_do_not_depend_on_the_other_rows(kernel, target, candidate, workload):
    """Those may be a tile's padding, which holds whatever shared memory held before."""
    sized = resized(workload, *sizes_for(get_operator(workload.op), (40, 272, 128)))
    (q, *others, out), kernel = check(kernel, sized, target).arguments, kernel.at(sized)
    again, tokens = torch.empty_like(out), 0 if workload.op == "paged_attention" else 2
    q.movedim(tokens, 0)[1::3] *= 2**12
    kernel(q, *others, again)
    assert same_bits(*(own.movedim(tokens, 0)[::3].clone() for own in (again, out)))


@for_samples(lambda _, own: own.op == "paged_attention" and "q_starts" in own.options)
def test_padding_tokens_are_zero_and_wild_indices_stay_inside(kernel, target, candidate, workload):
    op, sized = get_operator(workload.op), resized(workload, 5, 90, 8, 2, 40, 300, 128)
    *inputs, out = Operands(sized, find_device(target), seed=0).arguments
    given, kernel = op.named(sized, inputs), kernel.at(sized)
    given["q_starts"].copy_(torch.tensor([0, 0, 40, 41, 41, 60]))
    given["kv_lens"][2] = 0
    kernel(*inputs, out)
    compare("out", out, *op.reference(sized, inputs), op.tolerance(sized))
    assert out[:40].any() and not out[40].any() and not out[60:].any()
    data = Operands(sized, find_device(target), seed=0)
    for name in ("q_starts", "kv_lens", "block_table"):
        op.named(sized, data.arguments[:-1])[name].random_(-200, 400)
    kernel(*data.arguments)
    for guarded in (*data._outputs, *kernel.scratch):
        guarded.check_bands()


FP8 = {"kv_dtype": "fp8", "k_scale": "head", "v_scale": "head"}
PROMPTS = {"causal": True, "q_starts": True}


@for_samples(lambda _, own: own.op == "paged_attention" and "k_scale" in own.options)
def test_an_fp8_cache_takes_every_code_and_any_scale(kernel, target, candidate, workload):
    op, sized = get_operator(workload.op), resized(workload, 3, 3, 16, 4, 200, 150, 128)
    *inputs, out = Operands(sized, find_device(target), seed=0).arguments
    given, kernel = op.named(sized, inputs), kernel.at(sized)
    for name in ("k_cache", "v_cache")[: 1 + ("v_scale" in given)]:
        codes = given[name].view(torch.uint8)
        drawn = torch.randint_like(codes, 254)
        codes.copy_(codes.where(codes & 0x7F == 0x7F, drawn + (drawn >= 0x7F)))
    for name in given.keys() & {"q", "v_scale"}:  # scores and values keep their usual sizes
        given[name] /= 256
    given["k_scale"].copy_(torch.tensor([-1, 0, 2, 1e-3])[: len(given["k_scale"])])
    kernel(*inputs, out)
    compare("out", out, *op.reference(sized, inputs), op.tolerance(sized))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "sizes", "options"),
    [
        ("paged_attention", (40, 40, 28, 4, 3000, 4000, 128), {}),
        ("paged_attention", (40, 40, 64, 8, 3000, 4000, 64), {"sinks": True}),
        ("paged_attention", (9, 9, 32, 2, 900, 700, 48), {"page": 1}),
        ("paged_attention", (9, 400, 8, 2, 90, 700, 192), {"v_dim": 128, **PROMPTS}),
        ("paged_attention", (9, 400, 4, 2, 20, 700, 256), {"page": 256, **PROMPTS}),
        ("attention", (2, 8, 2, 150, 700, 80), {"causal": True, "kv_lens": True}),
    ],
)
def test_fp8_configs_drawn_from_the_space(pool, op, sizes, options):
    workload, device = get_operator(op).workload(sizes, "bf16", FP8 | options), find_device("cuda")
    found = candidates_of(templates_of(op, [GENERATED]), workload, device)
    drawn = random.Random(sizes[-1]).sample(found, min(len(found), 6))
    for candidate, library in [(c, pool.build(c, workload, device)) for c in drawn]:
        check(Kernel(candidate, workload, device, library.result()), workload, "cuda")


@for_samples(lambda _, own: own.op == "append_kv")
@pytest.mark.parametrize("skipped", [1, 16])
def test_a_cache_is_written_through_any_view(kernel, target, candidate, workload, skipped):
    """With one element between rows, only a few of them are aligned for vectors."""
    sized = resized(workload, 70, 3, 9, 128)
    arguments = [*map(raw, check(kernel, sized, target).arguments)]
    views = [*arguments]
    for cache in arguments[-2:]:
        cache.zero_()
    for at in (0, 1, -2, -1):
        views[at] = torch.nn.functional.pad(arguments[at], (skipped, 0))[..., skipped:]
    kernel(*arguments)
    kernel(*views)
    assert all(map(torch.equal, views[-2:], arguments[-2:]))


def mla(heads, **options):
    sizes = 5, 40 if options else 5, heads, 1, 60, 700, 576
    return get_operator("paged_attention").workload(sizes, "bf16", {"v_dim": 512, **options})


def test_mla_is_timed_with_its_values_in_its_keys_and_tested_without_too():
    op, workload = get_operator("paged_attention"), mla(16)
    data = Operands(workload, replace(find_device("cpu"), cache_bytes=1 << 20), seed=0)
    assert len({k.data_ptr() for _, k, *_ in data.rotation}) == len(data.rotation) == 3
    for _, k, v, *_ in data.rotation:
        assert (v.data_ptr(), v.stride(), v.shape[3]) == (k.data_ptr(), k.stride(), 512)
    keys = int(data.arguments[4].sum())
    assert op.traffic(workload) == 2 * (keys * 576 + 5 * 16 * (576 + 512))
    assert [op.inputs(own)[2].within for own in op.test_shapes(workload)][-2:] == ["k_cache", None]


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (16, {}),
        pytest.param(128, {"page": 64, "causal": True, "q_starts": True}, marks=pytest.mark.gpu),
        pytest.param(20, {"causal": True, "q_starts": True, "window": 90}, marks=pytest.mark.gpu),
    ],
)
def test_mla_at_every_test_shape(pool, target, heads, options):
    workload, device = mla(heads, **options), find_device(target)
    found = candidates_of(templates_of(workload.op, [GENERATED]), workload, device)
    drawn = random.Random(heads).sample(found, 1 if target == "cpu" else 6)
    for candidate, library in [(c, pool.build(c, workload, device)) for c in drawn]:
        kernel = Kernel(candidate, workload, device, library.result())
        for sized in (workload, *get_operator(workload.op).test_shapes(workload)):
            assert candidate.serves(sized, workload, device)
            check(kernel, sized, target)


@pytest.mark.parametrize(
    ("dim", "options", "family"),
    [
        (576, {"v_dim": 512}, "hopper.paged_mla"),
        (512, {}, "hopper.paged_mla"),
        (256, {}, "hopper.paged_attention"),
        (64, FP8, "hopper.paged_attention"),
        (256, FP8, "hopper.paged_attention"),
        (72, FP8, "cuda.paged_attention"),
        (512, FP8, "cuda.paged_attention"),
        (576, {}, "cuda.paged_attention"),
        (576, {"v_dim": 448}, "cuda.paged_attention"),
    ],
)
def test_the_width_of_a_head_chooses_its_templates(dim, options, family):
    workload = get_operator("paged_attention").workload(
        (4, 4, 16, 1, 99, 999, dim), "bf16", options
    )
    found = candidates_of(templates_of(workload.op, [GENERATED]), workload, H100)
    others = {c.template.name for c in found if not c.template.name.startswith(family)}
    assert others == ({"ampere.paged_decode_split_kv"} if family == PAGED else set())
    assert all(c.template.features(c.config, workload, H100)["estimate_us"] > 0 for c in found)
    assert len({c.template for c in found}) > 1
