"""Whose kernel a site takes, with real kernels on our side and a rival whose speed is set."""

import time
from functools import partial

import pytest
import torch

import tuner
from tests.helpers import GEMM
from tuner.integrations.engine.dry_run import workloads_of
from tuner.integrations.engine.products import Product
from tuner.integrations.engine.sites import Case, Site
from tuner.integrations.engine.timing import Stopwatch
from tuner.integrations.engine.verdicts import Verdicts

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("tuned_cpu")
SIZES = (16, 32, 64, 96, 128)  # the database has a record at 64


def decided(db, slow_at, error=0.0):
    w = torch.randn(128, 256)

    def cases(tokens):
        x = torch.randn(tokens, 256)

        def side(function, delay):
            time.sleep(delay)
            return function(x, w)

        theirs = partial(side, lambda x, w: x @ w.T * (1 + error), 0.01 * (tokens in slow_at))
        yield Case(theirs, partial(side, tuner.gemm, 0.003), partial(tuner.gemm, x, w))

    site = Site("product", SIZES, cases, CPU, tolerance=0.02)
    site.survey()
    site.decide(Verdicts(db, "a setting"), partial(Stopwatch, CPU))
    return site


def test_it_takes_only_what_is_tuned_and_has_won(db):
    site = decided(db, slow_at=(16, 32, 64, 128))
    assert site.summary() == "32-64, 128+"
    assert [n for n in (1, 16, 24, 32, 48, 64, 80, 96, 100, 128, 500) if site.is_ours(n)] == [
        32,
        48,
        64,
        128,
    ]
    assert site.missed == {GEMM.workload((m, 128, 256), "fp32") for m in (16, 500)}


def test_a_faster_kernel_with_another_result_is_not_taken(db):
    assert decided(db, slow_at=SIZES, error=0.1).won == set()


def test_a_restart_keeps_the_choices_unless_they_are_damaged(db):
    assert decided(db, slow_at=(64,)).summary() == decided(db, slow_at=()).summary() == "64"
    (stored,) = db.with_name("tuner.db.races").iterdir()
    stored.write_text(stored.read_text()[:40])
    assert decided(db, slow_at=(32,)).summary() == decided(db, slow_at=()).summary() == "32"


def test_choices_go_to_the_cache_where_the_bundle_cannot_be_written(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    db.with_name("tuner.db.races").touch()
    assert decided(db, slow_at=(64,)).summary() == decided(db, slow_at=()).summary() == "64"


def test_an_outline_runs_none_of_the_engines_products():
    product = Product(torch.ones(8, 16), torch.float32, is_ours=lambda tokens: tokens == 1)
    product.chosen = lambda x, scale: product.ours(x) if len(x) == 1 else pytest.fail("it ran")
    outline = product.outlined()
    assert [w.shape["m"] for w in workloads_of(lambda: outline(torch.ones(1, 16)))] == [1]
    assert torch.equal(outline(torch.ones(2, 16)), torch.zeros(2, 8))
