"""The search against measured times. RECORDED is a part of cpu.gemm's space, on an AMD Zen 3."""

import json
from pathlib import Path
from statistics import geometric_mean

import pytest

from tests.helpers import ROOT, finish, start
from tools import spaces
from tools.benchmark.suites import LAYERS
from tools.replay_search import replay

RECORDED = Path(__file__).parent / "fixtures" / "cpu-gemm.csv"


@pytest.fixture
def bare(tmp_path):
    """The same times without their template, so with no estimate to start from."""
    path = tmp_path / "bare.csv"
    path.write_text(RECORDED.read_text().partition("\n")[2])
    return path


def run(*arguments, status=0):
    return finish(start(ROOT / "tools" / "replay_search.py", *arguments), status)


def test_the_estimate_finds_the_best_in_a_few_trials():
    found = json.loads(run(RECORDED, "--trials", 8, "--seeds", 3).stdout)
    assert found["guided"] > 0.98
    assert found["random"] < 0.9
    assert (found["trials"], len(found["columns"])) == (8, 5)


def test_learning_alone_beats_chance(bare):
    found = spaces.read(bare)
    shares = replay(found, list(found), trials=24, seeds=5, transfer=False)
    assert shares["guided"] > shares["random"] + 0.03


def test_other_shapes_give_a_head_start(bare):
    found = spaces.read(bare)
    cold, taught = (
        geometric_mean(replay(found, [column], 4, 1, transfer)["guided"] for column in found)
        for transfer in (False, True)
    )
    assert taught > cold + 0.05


def test_three_models_teach_the_search_a_fourth_on_an_h100():
    found = spaces.read(RECORDED.with_name("h100-gemm-fp8.csv"))
    fourth = [f"ms_{m}x{n}x{k}" for n, k in LAYERS["qwen2.5-7b"] for m in (64, 512)]
    shares = replay(found, fourth, trials=8, seeds=1, transfer=True)
    assert shares["guided"] >= 0.98
    assert shares["borrowed"] >= 0.95
    assert shares["random"] < 0.9


def test_a_failed_config_costs_a_trial_and_an_absent_one_does_not(tmp_path):
    path = tmp_path / "space.csv"
    path.write_text("tile,layout,ms_card\n1,row,fail\n2,row,3.5\n4,row,\n4,column,7\n")
    found = json.loads(run(path, "--column", "card", "--seeds", 1).stdout)
    assert (found["guided"], found["trials"]) == (1, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tile,us\n1,2\n", "times in ms_NAME"),
        ("tile,ms_card\n1,-2\n", "ms_card has '-2'"),
        ("tile,ms_other\n1,2\n", "no column ms_card with times; there are ms_other"),
    ],
)
def test_a_bad_space_is_named(tmp_path, text, message):
    (tmp_path / "space.csv").write_text(text)
    assert message in run(tmp_path / "space.csv", "--column", "ms_card", status=2).stderr


@pytest.mark.slow
def test_a_space_is_recorded_and_read_back(tmp_path):
    knobs = "vector_axis=n rows=4 vectors=2 row_tiles=4 vector_tiles=1 tile_k=32/128"
    flags = [f"--knob={each}" for each in knobs.split()] + ["--shape=64x64x128", "--shape=64x64x32"]
    flags += ["--dtype=fp32", "--target=cpu", "--seconds=0.05"]
    finish(start("-m", "tools.record_space", tmp_path / "space.csv", "cpu.gemm", *flags))
    long, short = spaces.read(tmp_path / "space.csv").values()
    assert tuple(long.workload.shape.values()) == (64, 64, 128)
    assert [c.config.tile_k for c in long.times] == [32, 128]
    assert [c.config.tile_k for c in short.times] == [32]  # the other would be mostly padding
    assert all(time > 0 for space in (long, short) for time in space.times.values())
