"""The forms that kernels take on sm_80, built for this GPU and run on it."""

from dataclasses import replace

import pytest

from tests.schedules.kernel import Kernel
from tests.schedules.test_cubins import portable_samples
from tests.schedules.test_kernels import SHAPES, check, resized
from tuner.ops import get_operator
from tuner.schedules.arch import ARCHS
from tuner.schedules.device import find_device
from tuner.search_db import KernelStore
from tuner.workers.compiler import CompilePool, default_jobs

SAMPLES = [(c, w) for c, w in portable_samples("sm_80") if not c.template.name.startswith("cuda.")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A store of their own, since these kernels have the names of this card's."""
    newer = ARCHS["sm_90"].features - ARCHS["sm_80"].features
    device = replace(find_device("cuda"), refused=tuple(newer))
    store = KernelStore(tmp_path_factory.mktemp("older") / "tuner.db")
    with CompilePool(store, default_jobs()) as pool:
        yield device, {sample: pool.build(*sample, device) for sample in SAMPLES}


@pytest.mark.gpu
@pytest.mark.parametrize(("candidate", "workload"), SAMPLES, ids=str)
def test_awkward_sizes_without_newer_features(built, candidate, workload):
    (device, libraries), op = built, get_operator(workload.op)
    kernel = Kernel(candidate, workload, device, libraries[candidate, workload].result())
    sized = [resized(workload, *own) for own in SHAPES.get(op.name) or SHAPES[len(op.size_names)]]
    taken = [own for own in sized if not op.flaw(own) and candidate.serves(own, workload, device)]
    assert len(taken) >= 3
    for own in taken:
        check(kernel, own, "cuda")
