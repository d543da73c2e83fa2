"""An epilogue that no kernel knows of, and operands of different types."""

from dataclasses import replace

import pytest
import torch
import tvm

from tests.helpers import GEMM
from tests.schedules.kernel import Kernel
from tests.schedules.samples import for_samples
from tuner.measure.operands import Operands
from tuner.ops.core.epilogue import Per, Step
from tuner.ops.gemm import epilogue
from tuner.ops.gemm.declaration import declare
from tuner.ops.gemm.options import spec_for
from tuner.schedules.cuda.sm90.gemm.base import traits_for
from tuner.schedules.device import find_device
from tuner.schedules.toolchain.build import build_library


def rotate(activate, first, second, cos, sin):
    return first * cos - second * sin, first * sin + second * cos


def forget_epilogues():
    epilogue.epilogue_of.cache_clear()
    traits_for.cache_clear()


@pytest.fixture
def _rope(monkeypatch):
    """The last two steps become a rotation of each pair, by a table in the residual's place."""
    steps = epilogue._steps

    def with_rope(spec):
        return [
            *steps(spec)[:-2],
            Step("residual", rotate, Per.ELEMENT, spec.out_dtype, False, 2, 2),
        ]

    monkeypatch.setattr(epilogue, "_steps", with_rope)
    forget_epilogues()
    yield
    forget_epilogues()


@pytest.mark.usefixtures("_rope")
@for_samples(lambda _, w: w.options.get("activation") == "swiglu" and "residual" in w.options)
def test_every_template_applies_rope(tmp_path, target, candidate, workload):
    device, template, library = find_device(target), candidate.template, tmp_path / "kernel.so"
    if not candidate.accepts(workload, device):
        pytest.skip(f"not for {device}")
    tir = template.trace(candidate.config, workload, device)
    library.write_bytes(build_library(template, tir, device))
    for m, n, k in ((3, 16, 64), (150, 272, 256)):
        sized = workload.resized({"m": m, "n": n, "k": k})
        data, kernel = Operands(sized, device, seed=0), Kernel(candidate, sized, device, library)
        kernel(*data.arguments)
        assert data.arguments[-1].shape == (m, n)
        data.check(GEMM.tolerance(sized), kernel.scratch)


@pytest.mark.usefixtures("_rope")
def test_the_reference_of_that_is_a_complex_product():
    x, w, table = torch.randn(5, 7), torch.randn(6, 7), torch.randn(5, 6)
    (y,) = GEMM.reference(GEMM.workload((5, 6, 7), "fp32", {"residual": True}), (x, w, table))
    pairs, angles = (torch.view_as_complex(t.view(5, 3, 2)) for t in (x @ w.T, table))
    torch.testing.assert_close(y.float(), torch.view_as_real(pairs * angles).flatten(1))


def test_x_and_w_each_have_their_own_type():
    spec = replace(spec_for("fp32"), w_dtype="int8", w_scale="row")
    kernel = tvm.compile(declare(spec), tvm.target.Target.from_device("cpu"))["main"]
    x, w, scale = torch.randn(5, 40), torch.randint(-128, 128, (7, 40)).char(), torch.rand(7) / 64
    y = torch.empty(5, 7)
    kernel(x, w, scale, y)
    torch.testing.assert_close(y, x @ w.float().T * scale)
