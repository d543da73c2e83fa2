"""The sample configs as candidates, each with a workload to build it for."""

from functools import cache

import pytest

from tests.helpers import H100
from tests.schedules.sample_configs import HALF_VECTORS, RAGGED, SAMPLES
from tuner.candidates import Candidate
from tuner.ops import OPERATORS
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules import TEMPLATES
from tuner.schedules.device import cpu_device


def sizes_for(op, sizes=(512, 512, 512)):
    """The last few of these, where the operator takes them."""
    own = {"topk_gating": (sizes[0], 128, 8), "cosine_topk": (*sizes, 10)}
    own["attention"] = (2, 8, 2, *sizes[:2], min(sizes[2], 128))
    own["paged_attention"] = (sizes[0], sizes[0], 8, 2, 300, *own["attention"][4:])
    own["quant_gemv"] = (*sizes[:2], -(-sizes[2] // 256) * 256)
    own["grouped_gemm"] = (sizes[0], 5, *sizes[1:])
    own["moe"] = (sizes[0], 6, 2, *sizes[1:])
    own["rope"] = (sizes[0], 8, 2, 128, 48)
    own["append_kv"] = (sizes[0], 2, 40, 128)
    own["rope_append_kv"] = (*own["append_kv"], 8, 48)
    own["qkv_gemm"] = (sizes[0], 256, 64, sizes[2])
    own["fused_heads"] = (2, sizes[0], 8, 2, 64)
    own["cached_heads"] = (*own["fused_heads"], sizes[0] + 9)
    own["dequantize"] = own["quant_gemv"][1:]
    return own.get(op.name, sizes[-len(op.size_names) :])


@cache
def _all_samples():
    """A template with no sample config gets the first and the last config of its space."""
    found = [
        (
            Candidate(template, template.config_type(*knobs)),
            operator.workload(sizes, dtype, parse_pairs([options], ""), *sparsity),
        )
        for listed, width in ((SAMPLES, 512), (RAGGED, 509), (HALF_VECTORS, 100))
        for name, kind, options, knobs in listed
        for dtype, *sparsity in [kind.split()]
        for template in [TEMPLATES[name]]
        for operator in [OPERATORS[template.op]]
        for sizes in [sizes_for(operator, (512, 512, width))]
    ]
    listed = {name for name, *_ in SAMPLES}
    for template in TEMPLATES.values():
        if template.backend == "tvm" and template.name not in listed:
            operator, (target,) = OPERATORS[template.op], template.targets
            workload = operator.workload(sizes_for(operator), operator.defaults[target].dtype)
            configs = template.configs(workload, H100 if target == "cuda" else cpu_device(2))
            found += [
                (Candidate(template, c), workload) for c in configs[:: max(len(configs) - 1, 1)]
            ]
    return found


def samples(target, op=None):
    """Pairs of a candidate and a workload to build it for."""
    return [
        (candidate, workload)
        for candidate, workload in _all_samples()
        if target in candidate.template.targets and op in (None, workload.op)
    ]


def for_samples(wanted=lambda candidate, workload: True):
    """Run a test on the samples that it wants, each on its own target."""
    cases = [
        pytest.param(target, candidate, workload, marks=marks, id=name.replace(" ", ","))
        for target, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
        for candidate, workload in samples(target)
        if wanted(candidate, workload)
        for name in [f"{workload.dtype} {workload.sparsity} {candidate}"]
    ]
    return pytest.mark.parametrize(("target", "candidate", "workload"), cases)
