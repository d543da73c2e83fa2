"""The stopping rules, without a search around them."""

from types import SimpleNamespace

import pytest

from tests.helpers import GEMM
from tuner.schedules.device import find_device
from tuner.search.budget import Budget, Race
from tuner.search.model.transfer import TransferData
from tuner.search.settings import Settings

WORKLOAD = GEMM.workload((64, 64, 64), "fp32")


def budget(neighbours, **settings):
    return Budget(Settings(**settings), WORKLOAD, lambda: knowing([*range(65, 65 + neighbours)]))


def knowing(rows, dtype="fp32"):
    """What a device has learnt from tuning the workload with each of these numbers of rows."""
    device = find_device("cpu")
    transfer = TransferData(device)
    for m in rows:
        workload = GEMM.workload((m, 64, 64), dtype)
        transfer.add_winner(device, workload, [SimpleNamespace(generated=True)])
    return transfer


@pytest.mark.parametrize(
    ("rows", "dtype", "stops_early"),
    [
        ((4, 8, 16), "fp32", True),
        ((256, 512, 1024), "fp32", True),
        ((16, 32), "fp32", False),
        ((4, 8, 512), "fp32", False),  # none is within a factor of four
        ((1, 4, 16), "fp32", False),  # one is beyond a factor of 16
        ((4, 8, 16), "bf16", False),
    ],
)
def test_a_search_stops_early_after_three_similar_ones_with_one_near(rows, dtype, stops_early):
    assert Budget(Settings(), WORKLOAD, lambda: knowing(rows, dtype)).stops_early == stops_early


def test_a_search_waits_only_for_those_that_would_shorten_it():
    near, far = (WORKLOAD.resized({"m": m}) for m in (32, 4096))
    assert budget(2).should_wait([near])
    assert not budget(2).should_wait([far, GEMM.workload((32, 64, 64), "bf16")])
    assert not budget(1).should_wait([near])
    assert not budget(3).should_wait([near])
    assert not budget(2, trials=8).should_wait([near])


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
