import csv
import io
import json
import os
import pty
import re
import subprocess
from contextlib import suppress
from functools import partial

import pytest
import torch

from tests.helpers import A100, GEMM, H100, cli, cli_json, execute, script, start, stored_winner
from tuner.candidates import Candidate, best_standing
from tuner.cli.terminal import Forecast
from tuner.ops import get_operator
from tuner.schedules.device import find_device
from tuner.search.outcomes import Progress
from tuner.search_db import Database
from tuner.search_db.location import misses_path
from tuner.speedups import Comparison

SEARCH = ("search", "--target", "cpu", "-op", "gemm")
BEST_FIELDS = [
    "op", "shape", "dtype", "sparsity", "options", "device", "backend", "template", "config",
    "latency_us", "generated_us", "vendor_us", "trials", "stale", "rival", "speedup",
    "graphs_only", "call_us", "dense_us", "over_dense",
]  # fmt: skip


def test_the_main_job(target):
    flags = "--op GEMM --shape 32X64X128 --dtype torch.bfloat16 --option bias=yes --trials 3"
    searched = cli_json("search", "--target", target, *flags.split())
    (row,) = cli_json("db", "best")
    assert searched == [row]
    assert list(row) == BEST_FIELDS
    assert (row["shape"], row["dtype"]) == ({"m": 32, "n": 64, "k": 128}, "bf16")
    assert (row["options"], row["trials"], row["stale"]) == ({"bias": True}, 3, False)
    won_us = row["generated_us"] - row["call_us"] if row["backend"] == "tvm" else row["vendor_us"]
    assert row["latency_us"] == pytest.approx(won_us, abs=0.002)

    (timed,) = cli_json("bench", "--target", target)
    assert not timed["template"].startswith("vendor")
    assert timed["speedup"] == pytest.approx(timed["vendor_us"] / timed["generated_us"], rel=0.01)


def test_bench_overrides_a_knob_and_stores_nothing(run, run_json, tuned_cpu):
    before, flags = tuned_cpu.read_bytes(), ("bench", "--target", "cpu", "--shape", "5x3x1")
    workload = GEMM.workload((5, 3, 1), "fp32")
    best = Candidate.of(best_standing(stored_winner(tuned_cpu, workload), generated=True).trial)
    accepts = partial(best.template.accepts, workload=workload, device=find_device("cpu"))
    other = next(filter(accepts, best.config.neighbours())).to_json()
    ((knob, value),) = other.items() - best.config.to_json().items()
    (row,) = run_json(*flags, "--knob", f"{knob}={value},early_start=false")
    assert row["config"] == other
    assert tuned_cpu.read_bytes() == before
    (values,) = (each.values for each in best.config.knobs() if each.name == knob)
    refusal = f"{knob} takes {', '.join(map(str, values)).lower()}, not '77'"
    assert refusal in run(*flags, "--knob", f"{knob}=77", status=2).err
    assert "no template has a knob 'tile'" in run(*flags, "--knob", "tile=7", status=2).err


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = (*SEARCH, "--shape", "8x8x8", "--trials", "3")
    process = start("-m", "tuner", *command, stderr=theirs, env={"TERM": "xterm", "COLUMNS": 120})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert "8x8x8" in process.communicate()[0]
    assert re.search(
        r"━.*generated [\d.]+ us, torch [\d.]+ us \([\d.]+x\), \d:\d\d:\d\d left", shown.decode()
    )


def test_the_time_left_forgets_a_slow_start():
    forecast, workload = Forecast(1000), GEMM.workload((8, 8, 8), "fp32")

    def left(done, elapsed_s, budget_s=None):
        progress = Progress(workload, done, done, Comparison(), budget_s)
        return forecast.seconds_left(progress, elapsed_s)

    assert left(0.02, 14) is None
    assert left(0.5, 20, budget_s=70) == 70
    assert left(10, 100) == pytest.approx(9900, rel=0.2)
    steady = [left(done, 95 + done / 2) for done in range(11, 401)]
    assert steady[-1] == pytest.approx(300)


def test_dry_run_lists_each_workload_once_and_touches_nothing(run, db):
    flags = (
        "--shape",
        "1x2x3",
        "--shape",
        "m=1,n=2,k=3",
        "--dtype",
        "bf16,FP16",
        "--dtype",
        "half",
    )
    rows = json.loads(
        run("search", "-op=gemm", *flags, "--target", "LLVM", "--dry-run", "--format", "json").out
    )
    assert [(row["shape"]["k"], row["dtype"]) for row in rows] == [(3, "bf16"), (3, "fp16")]
    defaults = run("search", "-op", "gemm", "--target", "cuda", "--dry-run", "--format", "csv").out
    assert "gemm,512x4096x4096,bf16,dense,\n" in defaults
    assert not db.exists()


def test_formats_agree(run, tuned_cpu, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    rows = json.loads(run("db", "best", "--format", "JSON").out)
    table = list(csv.DictReader(io.StringIO(run("db", "best", "--format", "csv").out)))
    assert list(table[0]) == BEST_FIELDS
    assert [float(line["generated_us"]) for line in table] == [row["generated_us"] for row in rows]
    markdown, plain = run("db", "best", "--format", "md").out, run("db", "best").out
    assert len({line.count("|") for line in markdown.splitlines()}) == 1
    for line, row in zip(table, rows, strict=True):
        ratio = f"{row['speedup']:.2f}x"
        assert row["speedup"] == pytest.approx(row["vendor_us"] / row["generated_us"], abs=1e-3)
        for text in (markdown, plain):
            words = (line["shape"], ratio, line["template"], line["config"])
            assert any(all(word in shown for word in words) for shown in text.splitlines())


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ((), 5),
        (("--dtype", "bfloat16,half"), 3),
        (("--shape", "64x128x256", "--shape", "5x3x1"), 4),
        (("--shape", "N=1001"), 1),
        (("--option", "bias=true"), 1),
        (("-op", "gemm", "--option", "bias=false"), 4),
        (("--target", "cuda"), 0),
        (("--device", "h100"), 0),
        (("--backend", "tvm,torch"), 5),
    ],
)
def test_filters(run, tuned_cpu, flags, count):
    assert len(json.loads(run("db", "best", *flags, "--format", "json").out)) == count


def test_a_device_is_found_by_the_name_that_is_printed(run_json, tuned_cpu):
    rows = run_json("db", "best")
    assert run_json("db", "best", "--device", rows[0]["device"]) == rows
    assert not run_json("db", "best", "--device", rows[0]["device"].replace("(1 ", "(2 "))


@pytest.mark.parametrize(
    ("flags", "calls"),
    [
        ((), [4, 3, 2, 1]),
        (("-op", "silu"), [1]),
        (("--shape", "m=64", "--dtype", "bfloat16"), [4, 3]),
        (("--sparsity", "2:4"), [3]),
        (("--option", "bias=true"), [2]),
        (("--device", "a100"), [4]),
        (("--target", "cpu"), []),
    ],
)
def test_misses_take_the_same_filters(run_json, db, flags, calls):
    missed = [
        (H100, get_operator("silu").workload((64,), "bf16")),
        (H100, GEMM.workload((64, 64, 64), "fp16", {"bias": True})),
        (H100, GEMM.workload((64, 64, 64), "bf16", sparsity="2:4")),
        (A100, GEMM.workload((64, 64, 64), "bf16")),
    ]
    with Database(misses_path(db), write=True) as database:
        database.add_misses((d.to_json(), w.to_json(), n) for n, (d, w) in enumerate(missed, 1))
    assert [row["calls"] for row in run_json("db", "misses", *flags)] == calls


def test_show_ranks_the_finalists_first(run, tuned_cpu):
    rows = json.loads(run("db", "show", "--shape", "5x3x1", "--format", "json").out)
    ranks = [row["rank"] for row in rows if row["rank"]]
    assert len(rows) == 4
    assert [row["rank"] for row in rows[: len(ranks)]] == list(range(1, len(ranks) + 1))
    assert run("db", "show", "--shape", "5x3x1", "--top", "1").out.count("5x3x1") == 2


def test_stored_text_stays_text(run, tuned_cpu):
    execute(tuned_cpu, "UPDATE devices SET name = ?", "=cmd|[red]\x1b[2J")
    assert "=cmd|[red] [2J" in run("db", "best").out
    assert ",'=cmd" in run("db", "best", "--format", "csv").out
    assert r"=cmd\|" in run("db", "best", "--format", "markdown").out


def test_an_empty_listing_is_still_its_format(run, db):
    done = run("--db", db.with_name("other.db"), "db", "best", "--format", "json")
    assert done.out == "[]\n"
    assert "other.db does not exist yet" in done.err
    assert run("db", "best", "--format", "csv").out == ",".join(BEST_FIELDS) + "\n"
    assert list(db.parent.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("search",), "name an operator with -op"),
        (("search", "-op", "conv"), "unknown operator 'conv'"),
        (("search", "-op", "gemm", "--target", "tpu"), "unknown target 'tpu'"),
        ((*SEARCH, "--shape", "64x64"), "MxNxK"),
        ((*SEARCH, "--dtype", "fp64"), "gemm takes dtype"),
        ((*SEARCH, "--dtype", ","), "--dtype is empty"),
        ((*SEARCH, "--option", "bias"), "must be name=value"),
        ((*SEARCH, "--trials", "0"), "trials must be from 1"),
        ((*SEARCH, "--trials", "many"), "--trials"),
        ((*SEARCH, "--jobs", "-1"), "jobs must be from 1"),
        ((*SEARCH, "--time-budget", "soon"), "time budget 'soon'"),
        ((*SEARCH, "--backend", "triton"), "unknown backend 'triton'"),
        ((*SEARCH, "--format", "xml"), "unknown format 'xml'"),
        ((*SEARCH, "--db", "/dev/null"), "not a regular file"),
        ((*SEARCH, "--db", "/dev/null/tuner.db"), "cannot use the database"),
        ((*SEARCH, "--nope"), "--nope"),
        (("db", "best", "--shape", "z=3"), "no size 'z'"),
        (("db", "worst"), "worst"),
        (("bench", "--target", "cpu"), "run `tuner search` first"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, db, arguments, message):
    done = run(*arguments, status=2)
    assert (done.out, done.err.count("\n")) == ("", 1)
    assert done.err.startswith("error: ")
    assert message in done.err
    assert not db.exists()


def test_cuda_without_a_gpu_says_what_to_do(db):
    done = cli(
        "search", "--target", "cuda", "-op", "gemm", status=2, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    assert re.fullmatch(r"error: cannot use target cuda: .*--target cpu\n", done.stderr)
    assert not db.exists()


def test_a_missing_compiler_fails_no_trial(db):
    done = cli(*SEARCH, status=2, env={"CC": "no-such-compiler"})
    assert re.fullmatch(r"error: CC names 'no-such-compiler'.*install one.*\n", done.stderr)
    assert execute(db, "SELECT count(*) FROM trials") == [(0,)]


def test_a_skipped_workload_is_status_1():
    done = cli(*SEARCH, "--shape", "1000000x1000000x1000000", status=1)
    assert "skipped: needs" in done.stderr


def test_only_debug_shows_a_traceback(db):
    db.write_text("not a database, but long enough to have a header")
    assert "Traceback" not in cli("db", "best", status=2).stderr
    assert "Traceback" in cli("db", "best", "--debug", status=1).stderr


def test_a_closed_pipe_is_no_error(tuned_cpu):
    process = start("-m", "tuner", "db", "show", "--format", "json", stdout=subprocess.PIPE)
    process.stdout.close()
    assert process.stderr.read() == ""


@pytest.mark.parametrize("command", ["--help", "db best", "db show", "ops"])
def test_listings_import_nothing_heavy(tuned_cpu, command):
    done = script(
        f"""
        import sys
        from tuner.cli.main import main
        assert main({command.split()}) == 0
        print({{"torch", "tvm", "tvm_ffi", "xgboost", "numpy"}} & sys.modules.keys())
        """
    )
    assert done.stdout.endswith("\nset()\n")


def test_ops(run):
    gemm, quantize, *_ = json.loads(run("ops", "--format", "json").out)
    assert "wgmma" in gemm["needs"]["hopper.gemm"]
    assert (gemm["op"], gemm["sizes"], gemm["options"]["bias"]) == ("gemm", ["m", "n", "k"], False)
    assert "hopper.gemm" in gemm["templates"]
    assert (quantize["op"], quantize["options"]["out_dtype"]) == ("quantize_rows", "fp8")


def test_doctor_passes_here():
    rows = {row["check"]: row for row in cli_json("doctor")}
    assert {"GPU", "NVRTC", "CUDA headers", "C compiler", "apache-tvm", "database"} <= rows.keys()
    assert rows["GPU"]["status"] == ("ok" if torch.cuda.is_available() else "optional")
    assert all((row["status"] == "ok") == (row["fix"] is None) for row in rows.values())


def test_doctor_gives_the_fix_for_each_thing_missing(db):
    db.write_text("not a database, but long enough to have a header")
    rows = cli_json("doctor", status=1, env={"CC": "no-such-compiler"})
    fixes = {row["check"]: row["fix"] for row in rows if row["status"] == "missing"}
    assert fixes.keys() == {"C compiler", "database"}
    assert "apt-get install gcc" in fixes["C compiler"]
    assert "--db" in fixes["database"]
