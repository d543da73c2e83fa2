"""A sliding sparse layer from bf16 to bf16, as ours and as the vendor's library allows.

Ours is two launches: `quantize_rows` lifts as it quantises, and the GEMM applies the scales. The
peer is a compiled quantise-and-lift, the vendor's best product, and a compiled rescale.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tools.benchmark import winners
from tools.benchmark.results import LATE, Result
from tuner.measure import timing
from tuner.measure.operands import Operands, compare
from tuner.ops import Workload, get_operator
from tuner.ops.core.dtypes import DTYPES
from tuner.ops.core.low_precision import LARGEST
from tuner.ops.core.operator import Tolerance
from tuner.ops.gemm.options import mnk, spec_of, x_columns
from tuner.ops.quantize_rows.options import SMALLEST_SCALE
from tuner.schedules import GENERATED, templates_of
from tuner.search.session import Session
from tuner.search.sweep import search_in

_GEMM, _QUANTIZE = get_operator("gemm"), get_operator("quantize_rows")
_VENDORS = frozenset(t.backend for t in templates_of("gemm")) - {GENERATED}


def tune(session: Session, workloads: Sequence[Workload]) -> dict[Workload, Callable[[], Result]]:
    """Tune the parts of these lifted GEMMs' pipelines. Each function then times one."""
    for backends, parts in (
        (frozenset([GENERATED]), [*dict.fromkeys(map(_quantizing, workloads)), *workloads]),
        (_VENDORS, [_unscaled(workload) for workload in workloads]),
    ):
        search_in(replace(session, settings=replace(session.settings, backends=backends)), parts)
    return {workload: partial(_race, session, workload) for workload in workloads}


def _quantizing(workload: Workload) -> Workload:
    m, _, k = mnk(workload)
    options = {"out_dtype": workload.dtype, "lift": workload.sparsity}
    return _QUANTIZE.workload((m, k), "bf16", options)


def _unscaled(workload: Workload) -> Workload:
    return _GEMM.with_options(workload, {"x_scale": "none", "w_scale": "none", "fast_accum": True})


def _race(session: Session, workload: Workload) -> Result:
    data, (m, _, k) = Operands(workload, session.device, seed=0), mnk(workload)
    codes, _, x_scale, w_scale, y = data.arguments
    x = torch.randn(m, k, dtype=torch.bfloat16, device=y.device)

    def ours(knobs: Mapping[str, str]) -> timing.Launch:
        quantize, product = (
            winners.load_ours(session, part, knobs) for part in (_quantizing(workload), workload)
        )
        return lambda arguments: (quantize(x, codes, x_scale[:, None]), product(*arguments))

    torch.compiler.reset()  # or it gives up after a few shapes
    lifted = torch.compile(_lifter(workload), dynamic=False)
    rescaled = torch.compile(_rescaled, dynamic=False)
    vendor = winners.winner(session, _unscaled(workload), generated=False)
    sums = torch.empty_like(y)
    product = winners.load(session, _unscaled(workload), vendor)
    derivation = vendor.template.derivation(workload)
    weights = data.derived(derivation) if derivation else {}

    def peer(arguments: Sequence[Tensor]) -> Tensor:
        own_codes, own_scale = lifted(x)
        product(own_codes, weights.get(id(arguments[1]), arguments[1]), sums)
        result: Tensor = rescaled(sums, own_scale, w_scale)
        return result

    launches = ours({}), ours(LATE)
    launches[0](data.arguments)
    # A compiled division may round a few codes the other way.
    tolerance = Tolerance(2**-5, float(y.float().std()) / 8)
    compare("the peer's y", peer(data.arguments), y.double(), tolerance)
    return winners.race(session, data, launches, {vendor.template.backend: peer})


def _lifter(workload: Workload) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    pattern, width, k = spec_of(workload).pattern, x_columns(workload), mnk(workload)[2]
    largest, dtype = LARGEST[workload.dtype], DTYPES[workload.dtype].torch

    def quantise_and_lift(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = (x.float().abs().amax(1, keepdim=True) / largest).clamp(min=SMALLEST_SCALE)
        source = pattern.source(torch.arange(width, device=x.device))
        ratios = torch.where(source < k, x[:, source.clamp(max=k - 1)] / scale, 0)
        return (ratios.round() if dtype == torch.int8 else ratios).to(dtype), scale

    return quantise_and_lift


def _rescaled(sums: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    return (sums * x_scale * w_scale).to(sums.dtype)
