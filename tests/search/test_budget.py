"""The stopping rules, without a search around them."""

from types import SimpleNamespace

import pytest

from tests.helpers import GEMM
from tuner.search.budget import Budget, Race
from tuner.search.settings import Settings

WORKLOAD = GEMM.workload((64, 64, 64), "fp32")


def budget(neighbours, **settings):
    transfer = SimpleNamespace(tuned_neighbours=lambda workload: range(neighbours))
    return Budget(Settings(**settings), WORKLOAD, lambda: transfer)


@pytest.mark.parametrize(
    ("neighbours", "settings", "race"),
    [
        (2, {}, Race(is_short=False, is_final=True)),
        (3, {}, Race(is_short=True, is_final=True)),
        (3, {"backends": frozenset(["tvm"])}, Race(is_short=True, is_final=False)),
        (3, {"trials": 8}, Race()),
        (3, {"stop_early": False}, Race()),
    ],
)
def test_which_races_are_short_and_final(neighbours, settings, race):
    assert budget(neighbours, **settings).race() == race


def test_a_search_that_ran_out_of_time_is_not_final():
    unfinished = budget(0)
    unfinished.plan([SimpleNamespace(generated=True)] * 40, [])
    assert (unfinished.planned, unfinished.race().is_final) == (32, False)


@pytest.mark.parametrize(
    ("times", "trusts_model", "gain", "converged"),
    [
        ([10, 11, 10, 12, 10], True, 0, True),
        ([10, 11, 10, 12], True, 0, False),
        ([10, 11, 9, 12, 10], True, 0, False),
        ([10, 11, 10, 12, 10], True, 0.02, False),
        ([10, 11, 10, 12, 10], False, 0, False),
    ],
)
def test_when_a_search_has_converged(times, trusts_model, gain, converged):
    ranker = SimpleNamespace(gain=lambda: gain)
    proposer = SimpleNamespace(latencies=times, trusts_model=trusts_model, ranker=ranker)
    assert budget(3).has_converged(proposer) == converged
    assert not budget(3, trials=8).has_converged(proposer)
