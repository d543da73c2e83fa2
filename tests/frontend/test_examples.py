"""The example operators: against torch, as custom ops, and compiled for a GPU."""

import random

import pytest
import torch

from tests.frontend.test_door import Recorder
from tests.helpers import A100, H100
from tests.schedules.kernel import Kernel
from tools.declared_peers import PEERS
from tuner.candidates import Candidate
from tuner.measure.operands import Operands
from tuner.measure.results import WrongResultError
from tuner.ops import get_operator
from tuner.schedules import templates_of
from tuner.schedules.device import find_device
from tuner.schedules.toolchain import build, nvrtc

pytestmark = pytest.mark.usefixtures("examples")
FORMS = dict.fromkeys(("geglu", "soft_cap", "scaled_embedding"), "map") | {
    "average_pool": "stages", "linear_gelu_add": "gemv", "gated_linear": "gemv",
}  # fmt: skip


def sized(name, dtype="bf16", sizes=(12, 136, 264)):
    op = get_operator(name)
    return op, op.workload((sizes[0], *sizes[1 - len(op.size_names) :]), dtype)


@pytest.mark.parametrize("name", PEERS)
def test_it_gives_what_torch_gives_and_is_a_sound_custom_op(examples, name, target):
    op, workload = sized(name, "fp32", (3, 6, 10))
    inputs = Operands(workload, find_device(target), 0).arguments[: len(op.arguments)]
    function = getattr(examples, name)
    torch.testing.assert_close(function(*inputs), PEERS[name](*inputs))
    with Recorder() as recorder:
        function(*(t.clone() if torch.is_tensor(t) else t for t in inputs))
    torch.library.opcheck(*recorder.last)
    assert {t.dtype for t in op.outputs(sized(name)[1])} == {
        "fp32" if "entropy" in name else "bf16"
    }


@pytest.mark.parametrize("name", PEERS)
def test_kernels_are_right_and_a_small_error_is_noticed(pool, name, target):
    (op, tuned), device, draw = sized(name), find_device(target), random.Random(name)
    built = [
        (candidate, pool.build(candidate, tuned, device))
        for template in templates_of(name, ["tvm"])
        if target == "cuda" or f".{FORMS.get(name, 'rows')}." in template.name
        for workload in (tuned, sized(name, sizes=(700, 2048, 4096))[1])[: 1 + (target == "cuda")]
        for configs in [template.configs(workload, device)]
        for config in draw.sample(configs, min(len(configs), 1 + (target == "cuda")))
        for candidate in [Candidate(template, config)]
    ]
    assert built
    large = (30, 52, 1056) if name in ("qk_norm", "average_pool") else (300, 520, 1056)
    for workload in (sized(name, sizes=large)[1], *op.test_shapes(tuned), tuned):
        data = Operands(workload, device, seed=0)
        for candidate, library in (pair for pair in built if pair[0].accepts(workload, device)):
            kernel = Kernel(candidate, workload, device, library.result())
            data.poison_outputs()
            kernel(*data.arguments)
            data.check(op.tolerance(workload), kernel.scratch)
    result = data.arguments[-1].view(-1)
    result[result.abs().argmax()] *= 1 + (2**-6 if result.itemsize == 2 else 1e-4)
    with pytest.raises(WrongResultError, match="1 of"):
        data.check(op.tolerance(tuned))


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.slow
def test_its_best_guess_compiles_for_a_gpu_with_vectors(name):
    _, workload = sized(name, sizes=(16, 4096, 4096))
    for template in templates_of(name, ["tvm"]):
        device = A100 if name == "geglu" else H100
        if not template.last_resort and (configs := template.configs(workload, device)):
            best = min(configs, key=lambda c: template.features(c, workload, device)["estimate_us"])
            host = build.lower(template, template.trace(best, workload, device), device)
            source = host.imports[0].inspect_source()
            assert nvrtc.compile_cubin(source, template.cuda_arch(device)).code
            assert "v4.b32" in source or "wgmma" in source
