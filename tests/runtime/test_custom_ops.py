"""Every operator as torch's compiler, its exporter and its other modes see it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tuner
from tests.helpers import assert_linear, operands, script
from tests.runtime.forms import FORMS, activations, calls


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tuner":
            self.last = func, args, kwargs
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("form", FORMS)
def test_it_compiles_whole_for_every_size_and_passes_opcheck(form, target):
    function, counter = calls(target)[form], CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = activations(rows, target)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)
    assert f"tuner.{form.split()[0]}" in counter.graphs[-1].code
    with Recorder() as recorder:
        function(x)
    # torch cannot compare fp8 tensors, as its test of the schema would have to.
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(*recorder.last, test_utils=tests + ["test_schema"] * ("fp8" not in form))


@pytest.mark.slow
def test_inductor_runs_the_generated_kernel_at_any_rows(tuned, target):
    x, w = operands(64, 128, 256, torch.bfloat16, target)
    mode = "reduce-overhead" if target == "cuda" else None
    compiled = torch.compile(lambda x: tuner.gemm(x, w), fullgraph=True, dynamic=True, mode=mode)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setenv("TUNER_ON_MISS", "error")
        for rows in (64, 40, 40, 40):
            assert_linear(compiled(x[:rows]), x[:rows], w)
        with pytest.raises(tuner.MissError):
            compiled(x[:3])


def test_a_loaded_kernel_compiles_too(tuned_cpu):
    x, w = operands(64, 128, 256, torch.bfloat16, "cpu")
    kernel = tuner.load("gemm", (64, 128, 256), "bf16", device="cpu")
    assert_linear(torch.compile(lambda: kernel(x, w), backend="eager", fullgraph=True)(), x, w)


def test_a_compiled_call_records_its_gradient():
    x, w = (t.requires_grad_() for t in operands(4, 8, 16, torch.float32, "cpu"))
    torch.compile(tuner.gemm, backend="aot_eager", fullgraph=True)(x, w).sum().backward()
    torch.testing.assert_close(x.grad, w.sum(0).expand(4, 16))
    torch.library.opcheck(torch.ops.tuner.gemm.default, (x, w))


def test_a_bad_argument_is_named_while_compiling():
    compiled = torch.compile(tuner.gemm, backend="eager", fullgraph=True)
    with pytest.raises(Exception, match=r"x has shape \(2, 3\); it must be \[\.\.\., 5\]"):
        compiled(torch.ones(2, 3), torch.ones(4, 5))


def test_fake_tensors_never_reach_a_kernel(tuned_cpu):
    tuner.gemm(*operands(64, 128, 256, torch.float32, "cpu"))
    with FakeTensorMode():
        assert tuner.gemm(torch.empty(64, 256), torch.empty(128, 256)).shape == (64, 128)


def test_threads_share_an_op(tuned, target):
    pairs = [operands(rows, 128, 256, torch.bfloat16, target) for rows in range(40, 56)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda pair: torch.ops.tuner.gemm(*pair), pairs)
    for y, pair in zip(results, pairs, strict=True):
        assert_linear(y, *pair)


@pytest.mark.gpu
def test_an_op_follows_a_side_stream_into_a_graph(tune):
    tune("cuda")
    x, w = operands(64, 128, 256, torch.bfloat16, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.ops.tuner.gemm(x, w)
    with torch.cuda.graph(graph, stream=stream):
        y = torch.ops.tuner.gemm(x, w)
    x.normal_()
    graph.replay()
    assert_linear(y, x, w)


def test_an_exported_program_runs_in_another_process(tmp_path):
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return tuner.silu(tuner.gemm(x, self.weight, self.bias))

    layer, x = Layer(16, 8).requires_grad_(False), torch.randn(7, 16)
    program = torch.export.export(layer, (x[:4],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert "tuner.gemm" in str(program.graph)
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.save((x, layer(x)), tmp_path / "data.pt")
    script(f"""
        import torch, tuner
        x, y = torch.load("{tmp_path}/data.pt")
        assert torch.equal(torch.export.load("{tmp_path}/layer.pt2").module()(x), y)
        compiled = torch.compile(lambda x: tuner.softmax(x), backend="eager", fullgraph=True)
        assert torch.equal(compiled(x), x.softmax(-1))  # its name loads while it is traced
    """)


def test_every_call_that_the_first_release_took_means_the_same():
    """Exported programs hold their calls' positions, keywords and defaults."""
    for line in (Path(__file__).parent / "fixtures/schemas_v1.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.tuner, old.name.partition("::")[2]).default._schema
        places = {argument.name: (at, argument) for at, argument in enumerate(new.arguments)}
        for at, was in enumerate(old.arguments):
            now_at, now = places.pop(was.name)
            assert now.kwarg_only == was.kwarg_only and (was.kwarg_only or now_at == at), line
            assert was.type.isSubtypeOf(now.type), line
            if was.has_default_value():
                assert now.has_default_value() and now.default_value == was.default_value, line
        assert all(argument.has_default_value() for _, argument in places.values()), line
        assert [r.type for r in new.returns] == [r.type for r in old.returns], line
