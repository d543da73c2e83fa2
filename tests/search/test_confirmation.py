from hypothesis import given, strategies as st

from tests.helpers import GEMM, execute, stored_trials, stored_winner
from tests.search.faulty import Faulty
from tuner.candidates import Candidate
from tuner.measure.results import Timing
from tuner.schedules import TEMPLATES
from tuner.schedules.device import find_device
from tuner.search.budget import Race
from tuner.search.confirmation import confirm, contenders, rank
from tuner.search.session import open_session
from tuner.search.settings import Settings
from tuner.search.sweep import search


def test_one_lucky_sample_leaves_the_incumbent():
    incumbent = Timing.of([10.0, 10.1, 9.9, 10.0, 10.2, 10.0, 9.9])
    lucky = Timing.of([10.4, 10.5, 0.1, 10.4, 10.3, 10.5, 10.4])
    assert rank({"lucky": lucky, "old": incumbent}, ["old"]) == ["old", "lucky"]


def test_a_gain_must_exceed_the_noise():
    old = Timing(10, 0.02)
    assert rank({"old": old, "new": Timing(9.7, 0.02)}, ["old"]) == ["old", "new"]
    assert rank({"old": old, "new": Timing(9.5, 0.02)}, ["old"]) == ["new", "old"]
    assert rank({"old": Timing(10, 0), "new": Timing(9.95, 0)}, ["old"]) == ["old", "new"]


@given(st.lists(st.floats(1, 2), min_size=1, max_size=8), st.sets(st.integers(0, 7)))
def test_no_rank_is_held_by_a_clearly_slower_kernel(latencies, incumbents):
    ranking = rank({i: Timing(us, 0) for i, us in enumerate(latencies)}, sorted(incumbents))
    assert sorted(ranking) == list(range(len(latencies)))
    for place, i in enumerate(ranking):
        allowance = 1.01 if i in incumbents else 1
        assert latencies[i] <= allowance * min(latencies[j] for j in ranking[place:])


def test_variants_of_one_tile_do_not_crowd_out_the_next_tile():
    template = TEMPLATES["hopper.gemm"]
    ordered = [
        Candidate(template, template.config_type(128, tile_n, stages, 2, 1, 1, False, False, True))
        for tile_n in (80, 64)
        for stages in (3, 4, 5, 6, 7, 8, 9)
    ]
    assert contenders(ordered) == [*ordered[:4], ordered[7]]


def test_a_lucky_trial_loses_the_head_to_head(db, monkeypatch):
    """The lucky kernel sleeps, so that no load on the machine can hide which one is slower."""
    monkeypatch.setitem(TEMPLATES, Faulty.name, Faulty("none"))
    workload, device = GEMM.workload((16, 16, 16), "fp32"), find_device("cpu")
    settings = Settings(backends=frozenset({"faulty"}))
    search([workload], device, db, settings)
    incumbent = stored_winner(db, workload).standings[0].trial
    execute(
        db,
        "INSERT INTO trials SELECT NULL, 'lucky', device, workload, provenance, backend, template,"
        " ?, status, 0.001, NULL, NULL, NULL, '2999-01-01T00:00:00.000000+00:00'"
        " FROM trials",
        '{"fault":"slow"}',
    )
    search([workload], device, db, settings)
    standings = stored_winner(db, workload).standings
    assert standings[-1].trial.uid == "lucky"
    assert standings[-1].latency_us > standings[0].latency_us
    assert incumbent in [standing.trial for standing in standings[:-1]]


def test_a_short_race_keeps_each_templates_first_that_passes_the_test_shapes(db, monkeypatch):
    """The kernel that wins the race is wrong at ragged sizes."""
    monkeypatch.setitem(TEMPLATES, Faulty.name, Faulty("ragged_only", "slow"))
    workload, device = GEMM.workload((16, 16, 16), "fp32"), find_device("cpu")
    template = TEMPLATES[Faulty.name]
    with open_session(db, device, Settings(), write=True) as session:
        for config in template.configs(workload, device):
            session.record(Candidate(template, config), workload, 1.0)
        confirm(session, workload, Race(is_short=True))
    (standing,) = stored_winner(db, workload).standings
    assert standing.trial.config == {"fault": "slow"}
    failure = stored_trials(db, workload)[-1]
    assert (failure.config, failure.status) == ({"fault": "ragged_only"}, "wrong_result")
