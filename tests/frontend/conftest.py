import runpy
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT
from tuner.api.torch_ops import define
from tuner.frontend.registry import unregister
from tuner.ops import OPERATORS


@pytest.fixture(autouse=True)
def _only_built_ins_afterwards(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    before = set(OPERATORS)
    yield
    for name in OPERATORS.keys() - before:
        unregister(name)
        define(None, name)


@pytest.fixture
def examples():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/operators.py")))


@pytest.fixture
def pool(warm_workers):
    return warm_workers.pool
