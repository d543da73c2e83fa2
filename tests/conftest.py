import json
import os
import shutil

import pytest
import torch
from hypothesis import settings

from tests.helpers import GEMM, TARGETS
from tests.warm import WarmWorkers
from tuner.cli.main import main
from tuner.runtime.misses import flush_misses
from tuner.schedules.device import find_device
from tuner.search.outcomes import Result
from tuner.search.settings import Settings
from tuner.search.sweep import search
from tuner.search_db import KernelStore

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# (shape, dtype, bias) of the workloads in the `tuned` database.
TUNED = [
    ((64, 128, 256), "bf16", False),
    ((64, 128, 256), "fp16", True),
    ((64, 128, 256), "fp32", False),
    ((37, 1001, 523), "bf16", False),
    ((5, 3, 1), "fp32", False),
]


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _no_user_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TUNER_")]:
            patch.delenv(name)
        patch.setenv("TUNER_TABLES", "none")
        patch.setenv("TUNER_BORROW", "0")  # it would add seconds to every miss
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Tests run side by side, and a search cannot time several threads on a busy machine.
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def warm_workers(tmp_path_factory, worker_id, _no_user_settings):
    """Searches in this process share theirs, and all of pytest's workers share the kernels."""
    own = tmp_path_factory.getbasetemp()
    store = KernelStore((own if worker_id == "master" else own.parent) / "warm.db")
    with WarmWorkers(store) as workers, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuner.search.session.start_workers", workers.lend)
        yield workers


@pytest.fixture
def run(capsys):
    """A command in this process; its stdout and stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        returned, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture
def run_json(run):
    return lambda *arguments, **options: json.loads(
        run(*arguments, "--format", "json", **options).out
    )


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Every test has a database of its own, not yet made."""
    path = tmp_path / "tuner.db"
    monkeypatch.setenv("TUNER_DB", str(path))
    torch.manual_seed(0)
    yield path
    flush_misses()


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    """The folder of a real search of TUNED on a target, made once."""
    folders = {}

    def folder(target):
        if target not in folders:
            path = tmp_path_factory.mktemp(target) / "tuner.db"
            workloads = [GEMM.workload(shape, dtype, {"bias": b}) for shape, dtype, b in TUNED]
            outcomes = search(workloads, find_device(target), path, Settings(trials=4))
            assert {outcome.result for outcome in outcomes} == {Result.TUNED}, outcomes
            folders[target] = path.parent
        return folders[target]

    return folder


@pytest.fixture
def tune(searched, db, monkeypatch):
    """Fill this test's database for a target. A call then runs a generated kernel, or raises."""

    def fill(target):
        shutil.copytree(searched(target), db.parent, dirs_exist_ok=True)
        monkeypatch.setenv("TUNER_ON_MISS", "error")
        monkeypatch.setenv("TUNER_BACKENDS", "tvm")
        return db

    return fill


@pytest.fixture
def tuned(tune, target):
    return tune(target)


@pytest.fixture
def tuned_cpu(tune):
    return tune("cpu")
