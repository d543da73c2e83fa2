import pytest
import torch

import tuner
from tuner.schedules.device import find_device
from tuner.search.outcomes import Result
from tuner.search.settings import Settings
from tuner.search.sweep import search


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


@pytest.fixture(scope="module")
def databases(request, tmp_path_factory):
    """Gives a target's database, in which the module's `workloads_on` it are searched once."""
    paths = {}

    def of(target):
        if target not in paths:
            paths[target] = tmp_path_factory.mktemp(target) / "tuner.db"
            workloads = request.module.workloads_on(target)
            outcomes = search(workloads, find_device(target), paths[target], Settings(trials=3))
            assert {outcome.result for outcome in outcomes} == {Result.TUNED}, outcomes
        return paths[target]

    return of
