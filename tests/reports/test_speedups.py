"""A speed-up is over what a user would otherwise call, and says where it holds."""

import re

import pytest

from tests.helpers import GEMM, execute, stored_trials
from tests.records import store_race
from tests.schedules.test_baselines import CPU, named
from tuner.candidates import Candidate
from tuner.ops import get_operator
from tuner.schedules import TEMPLATES
from tuner.schedules.device import find_device
from tuner.schedules.knobs import Config
from tuner.schedules.vendor.baselines.rows import GatingBaseline
from tuner.search.model.transfer import TransferData
from tuner.speedups import CPU_CALL_US

MASKED = named("attention 4x32x8x1x4096x128 bf16 causal=1 kv_lens=1")
ASKED = ("-op", "attention", "--shape", "4x32x8x1x4096x128", "--option", "causal=1,kv_lens=1")
RATIO = re.compile(r"\d\.\d+x")


class Broken(GatingBaseline):
    def timed(self, config, workload, device):
        raise RuntimeError("no such kernel")


def everything_shown(run, tmp_path):
    run("report", "-o", tmp_path / "report.html")
    texts = [
        run("db", "best").out,
        run("db", "best", "--format", "markdown").out,
        run("explain", "--device", "h100", *ASKED).out,
        (tmp_path / "report.html").read_text(),
    ]
    return [" ".join(text.split()) for text in texts]


def test_our_own_fallback_gives_no_speed_up_anywhere(run, run_json, db, tmp_path):
    store_race(db, MASKED, 20, 600)
    for (row,) in run_json("db", "best"), run_json("explain", "--device", "h100", *ASKED):
        assert (row["generated_us"], row["vendor_us"], row["speedup"]) == (20, None, None)
    for text in everything_shown(run, tmp_path):
        assert not RATIO.search(text) and 'class="heat"' not in text and "2900" not in text


def test_the_rival_is_named_everywhere(run, run_json, db, tmp_path):
    store_race(db, MASKED, 20, 600, others={"baseline.sdpa": 30})
    (row,) = run_json("db", "best")
    assert (row["rival"], row["vendor_us"], row["speedup"]) == ("masked SDPA", 30, 1.5)
    *_, page = texts = everything_shown(run, tmp_path)
    assert all("masked SDPA" in text and "1.50x" in text for text in texts)
    assert "over masked SDPA</figcaption>" in page


def test_the_shipped_table_flatters_nothing(run_json, monkeypatch):
    monkeypatch.delenv("TUNER_TABLES")
    rows = run_json("db", "best", "--device", "h100", "-op", "attention")
    padded = [row for row in rows if "kv_lens" in row["options"] and row["shape"]["batch"] > 1]
    assert {row["rival"] for row in padded} == {"masked SDPA"}  # one sequence is sliced instead
    assert all(bool(row["rival"]) == bool(row["vendor_us"]) == bool(row["speedup"]) for row in rows)
    assert "cuDNN" in {row["rival"] for row in rows}


def test_a_cpu_kernel_pays_for_its_call(run, run_json, db):
    for size, ours_us, torch_us in ((576, 0.9, 2), (1 << 22, 1000, 2000)):
        store_race(db, get_operator("add").workload((size,), "fp32"), ours_us, torch_us, CPU)
    small, large = run_json("db", "best")
    assert (small["latency_us"], small["generated_us"]) == (0.9, 0.9 + CPU_CALL_US)
    assert small["speedup"] == pytest.approx(small["vendor_us"] / small["generated_us"], abs=1e-3)
    assert small["speedup"] == 0.5128 and large["speedup"] > 1.95
    store_race(db, get_operator("add").workload((576,), "fp32"), 0.9, 1, CPU)
    why = run_json("explain", "--device", "a cpu", "-op", "add", "--shape", 576)[0]["why"]
    assert "a call from Python uses up its lead" in why


def test_a_gain_within_a_launch_holds_in_graphs_only(run, run_json, db, tmp_path):
    for m, ours_us, torch_us in ((16, 4, 6), (32, 5, 4), (4096, 40, 60)):
        store_race(db, GEMM.workload((m, 2048, 2048), "bf16"), ours_us, torch_us)
    assert [row["graphs_only"] for row in run_json("db", "best")] == [True, False, False]
    assert len(re.findall(r"x +graphs", run("db", "best").out)) == 1
    run("report", "-o", tmp_path / "report.html")
    cells = re.findall(r'class="heat"[^>]*>([^<]*)', (tmp_path / "report.html").read_text())
    assert cells == ["*1.50", "0.80", "1.50"]


@pytest.mark.parametrize(("winner_us", "dense_us"), [(20, 20), (50, 30), (None, 30)])
def test_a_sparse_row_gives_the_fastest_dense_time(run, run_json, db, winner_us, dense_us):
    sparse = GEMM.workload((64, 2048, 2048), "bf16", sparsity="2:4")
    store_race(db, sparse, 60, 250, others={"baseline.dense_gemm": 30})
    if winner_us:
        store_race(db, GEMM.workload((64, 2048, 2048), "bf16"), winner_us, 55)
    (row,) = run_json("db", "best", "--sparsity", "2:4")
    assert (row["rival"], row["speedup"]) == ("dense torch", 0.5)
    assert (row["dense_us"], row["over_dense"]) == (dense_us, round(dense_us / 60, 3))
    assert f"loss {dense_us / 60:.2f}x" in run("db", "best", "--pivot", "sparsity").out


def test_an_old_sparse_row_has_no_speed_up_over_unpacking(run, run_json, db):
    store_race(db, GEMM.workload((64, 2048, 2048), "bf16", sparsity="2:4"), 60, 250)
    assert "no dense winner" in run("db", "best", "--pivot", "sparsity").err
    store_race(db, GEMM.workload((64, 2048, 2048), "bf16"), 20, 21)
    assert RATIO.findall(run("db", "best", "--sparsity", "2:4").out) == ["0.33x"]


def test_a_baseline_takes_no_trial_and_never_serves(run, run_json, db, target):
    workload = named("attention 2x4x2x1x64x64 fp16 kv_lens=1")
    asked = ("-op", "attention", "--shape", "2x4x2x1x64x64", "--dtype", "fp16", "--target", target)
    asked += ("--option", "kv_lens=1")
    said = run("search", *asked, "--trials", 2).err
    assert "attention: generated over masked SDPA, geometric mean" in said
    ours = [t for t in stored_trials(db, workload, target) if t.template != "baseline.sdpa"]
    assert sorted(trial.backend for trial in ours) == ["torch", "tvm"]
    assert "1 already tuned" in run("search", *asked, "--trials", 2).err
    (timed,) = run_json("bench", *asked)
    assert (timed["rival"], timed["torch_us"]) == ("masked SDPA", timed["vendor_us"])
    first = "SELECT id FROM trials WHERE template = 'baseline.sdpa'"
    execute(db, f"UPDATE standings SET rank = -1 - rank WHERE trial IN ({first})")
    assert run_json("explain", *asked)[0]["template"] != "baseline.sdpa"


def test_a_tuned_workload_gains_its_rival_and_survives_its_failure(run, run_json, db, monkeypatch):
    asked = ("-op", "topk_gating", "--shape", "8x16x2", "--target", "cpu")
    with monkeypatch.context() as patch:
        patch.setitem(TEMPLATES, "baseline.topk_gating", Broken("topk_gating"))
        said = run("search", *asked, "--trials", 2).err
        assert "no rival was timed for 1" in said and "1 tuned" in said
        (timed,) = run_json("bench", *asked)
        assert [timed[name] for name in ("vendor_us", "torch_us", "speedup")] == [None] * 3
    execute(db, "DELETE FROM trials WHERE status != 'ok'")
    (row,) = run_json("search", *asked, "--trials", 2)
    assert (row["rival"], row["trials"]) == ("eager torch", 3)


def test_a_baseline_does_not_rule_a_vendor_out_of_a_short_search():
    device, workload = find_device("cpu"), GEMM.workload((64, 64, 64), "int8")
    names = ("baseline.dense_gemm", "vendor.onednn_gemm", "vendor.torch_gemm")
    dense, first, second = (Candidate(TEMPLATES[name], Config()) for name in names)
    transfer = TransferData(device)
    transfer.add_trials(device, workload, [(dense, 1), (first, 10), (second, 11)])
    transfer.add_winner(device, workload, [])
    kept, _ = transfer.worthwhile(workload.resized({"m": 96}), [first, second])
    assert kept == [first, second]
