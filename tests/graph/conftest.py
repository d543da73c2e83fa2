import pytest
import torch
from torch._functorch import config as aot_config
from torch._inductor import compile_fx

from tuner.frontend.graph import context


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    """Small tensors are fused on a CPU too, and a miss is silent."""
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    monkeypatch.setattr(context, "_LEAST_CPU_BYTES", 0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def uncompiled(monkeypatch):
    """The rewritten graph runs as it is, which saves the seconds that Inductor takes."""

    def as_it_is(module, *given, **keywords):
        def run(arguments):
            return module(*arguments)

        run._boxed_call = True
        return run

    monkeypatch.setattr(compile_fx, "compile_fx_inner", as_it_is)
    with aot_config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def every_join(monkeypatch):
    """Calls are joined even where only torch can run the result, as on a CPU."""
    monkeypatch.setattr(context, "has_kernel", lambda *_: True)
