"""Whose kernel a site takes, with real kernels on our side and a rival whose speed is set."""

import time
from functools import partial

import pytest
import torch

import tuner
from tests.helpers import GEMM
from tuner.integrations.engine.decoder import Cache, Decoder, Layer, Norm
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
        yield Case(theirs, {"ours": partial(side, tuner.gemm, 0.003)})

    site = Site("product", SIZES, cases, CPU, tolerance=0.02)
    site.survey()
    site.decide(Verdicts(db, "a setting"), partial(Stopwatch, CPU))
    return site


def test_it_takes_only_what_is_tuned_and_has_won(db):
    site = decided(db, slow_at=(16, 32, 64, 128))
    assert site.summary() == "32-64, 128+"
    assert [n for n in (1, 16, 24, 32, 48, 64, 80, 96, 100, 128, 500) if site.way(n)] == [
        32,
        48,
        64,
        128,
    ]
    assert site.missed == {GEMM.workload((m, 128, 256), "fp32") for m in (16, 500)}


def test_a_faster_kernel_with_another_result_is_not_taken(db):
    assert decided(db, slow_at=SIZES, error=0.1).chosen == {}


def test_a_restart_keeps_the_choices_unless_they_are_damaged(db):
    assert decided(db, slow_at=(64,)).summary() == decided(db, slow_at=()).summary() == "64"
    (stored,) = db.with_name("tuner.db.races").iterdir()
    stored.write_text(stored.read_text()[:40])
    assert decided(db, slow_at=(32,)).summary() == decided(db, slow_at=()).summary() == "32"


def test_choices_go_to_the_cache_where_the_bundle_cannot_be_written(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    db.with_name("tuner.db.races").touch()
    assert decided(db, slow_at=(64,)).summary() == decided(db, slow_at=()).summary() == "64"


@pytest.mark.parametrize("has_head_norms", [False, True])
def test_a_folded_step_is_the_fused_one(has_head_norms, monkeypatch):
    """Only Hopper has kernels for it, so torch runs both here."""
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")

    def drawn(*shape):
        return (torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1)).bfloat16()

    qkv = Product(drawn(128, 64), torch.bfloat16, drawn(128))
    out, gate_up, down = (Product(drawn(n, 64), torch.bfloat16) for n in (64, 128, 64))
    first, second, *head_norms = (Norm(drawn(size), 1e-5) for size in (64, 64, 32, 32))
    cache = Cache(*drawn(2, 1, 16, 1, 32), torch.arange(5))

    def attend(q, k, v):
        return q * cache.keys[0, :5] + cache.values[0, :5]

    norms = tuple(head_norms) if has_head_norms else None
    layer = Layer(first, qkv, (2, 1, 1), norms, lambda n: cache, attend, out, second, gate_up, down)
    decoder, x = Decoder([layer] * 2, first, drawn(8, 32) * 5, on_hopper=True), drawn(5, 64) * 8
    assert (decoder.ways(16), decoder.ways(17)) == (["fused", "folded"], ["fused"])
    fused, folded = (decoder.run(way, x, torch.arange(5)).float() for way in decoder.ways(5))
    assert (fused - folded).norm() < 0.02 * fused.norm()
