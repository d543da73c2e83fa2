import pytest
import torch

import tuner


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "tuner.db"


@pytest.fixture(params=["tvm", "torch"])
def backend(request, shared_db, monkeypatch):
    """With `tvm`, each call tunes its workload and must run a generated kernel."""
    if request.param == "torch":
        monkeypatch.setenv("TUNER_ON_MISS", "ignore")
        yield
        return
    for name, value in (("DB", str(shared_db)), ("ON_MISS", "error"), ("BACKENDS", "tvm")):
        monkeypatch.setenv(f"TUNER_{name}", value)
    with tuner.autotune(trials=1, backends=["tvm"]):
        yield


@pytest.fixture(params=["tvm", "torch"])
def draw(request, target, monkeypatch):
    """Makes tensors; a call then runs on that backend, or raises."""
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    monkeypatch.setenv("TUNER_BACKENDS", request.param)
    with tuner.autotune(1, [request.param]):
        yield lambda *shape: torch.randn(*shape, device=target)
