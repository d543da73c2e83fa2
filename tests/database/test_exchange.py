"""`tuner db export` and `tuner db import`."""

import csv
import gzip
import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import A100, GEMM, H100, execute
from tests.records import store_race
from tuner.search_db import exports

FIXTURES = Path(__file__).parent / "fixtures"
SMALL, LARGE = (GEMM.workload((m, 4096, 4096), "bf16") for m in (64, 4096))


@pytest.fixture
def exported(run, db):
    """The lines of a database with two devices, a superseded race and a failed trial."""
    for workload, ours_us, device in ((SMALL, 15, H100), (SMALL, 14, H100), (LARGE, 600, A100)):
        store_race(db, workload, ours_us, 16, device)
    execute(db, "DELETE FROM standings WHERE trial = 1")
    execute(
        db,
        "UPDATE trials SET status = 'timeout', latency_us = NULL, error = ? WHERE id = 1",
        "é\n\u2028",
    )
    return run("db", "export", "-").out.splitlines(keepends=True)


def imported(run, folder, *contents, status=0):
    """Into a new database: what the command said, and the database's own export."""
    path = folder / f"{random.getrandbits(64)}.db"
    for content in contents:
        (folder / "in.jsonl").write_bytes(
            content if isinstance(content, bytes) else "".join(content).encode()
        )
        said = run("db", "import", folder / "in.jsonl", "--db", path, status=status).err
    assert path.exists() == (status == 0)
    return said, status or run("db", "export", "-", "--db", path).out.splitlines(keepends=True)


def test_lines_are_sorted_and_come_back_in_any_order_or_overlap(run, exported, tmp_path):
    assert exported == sorted(exported) and len(exported) == 15
    for seed in range(5):
        shuffled = random.Random(seed).sample(exported * 2, 30)
        assert imported(run, tmp_path, shuffled)[1] == exported
    older, newer = exported[:10], exported[:5] + exported[10:]
    for parts in ((older, newer), (newer, older)):
        said, lines = imported(run, tmp_path, *parts)
        assert lines == exported
        assert "5 records added" in said and "5 there already" in said


def test_winners_and_trial_counts_survive(run, run_json, exported, db, tmp_path):
    run("db", "export", tmp_path / "all.jsonl.gz")
    run("db", "export", tmp_path / "few.jsonl", "--winners", "--device", "H100")
    for name, source in (
        ("a", tmp_path / "all.jsonl.gz"),
        ("b", db),
        ("c", tmp_path / "few.jsonl"),
    ):
        run("db", "import", source, "--db", tmp_path / name)
    assert run_json("db", "best") == run_json("db", "best", "--db", tmp_path / "a")
    assert run_json("db", "show") == run_json("db", "show", "--db", tmp_path / "b")
    (row,) = run_json("db", "best", "--db", tmp_path / "c")
    assert (row["generated_us"], row["trials"]) == (14, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_windows_saves_it(run, exported, tmp_path, encoding):
    text = "\r\n".join([*(json.dumps(json.loads(line), sort_keys=True) for line in exported), ""])
    assert imported(run, tmp_path, f"{text}\r\n".encode(encoding))[1] == exported


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "in.jsonl, line 1: format: it is 2, newer than 1; upgrade"),
        ('"format":1', '"format":1.0', "line 1: format: Input should be a valid integer"),
        ('"record":"trial"', '"record":[]', "line 1: record: Input should be 'trial' or"),
        ('"status":"ok"', '"status":"fine"', "line 1: status: Input should be 'ok'"),
        ('"backend":"tvm"', r'"backend":"\ud800"', "line 1: backend: "),
        ('"options":{}', '"options":{"bias":[]}', "line 1: workload.options.bias"),
        ('"format":1}', '"form', "line 1: this is not a whole JSON line"),
        (
            '"latency_us":1200.0',
            '"latency_us":NaN',
            "line 1: latency_us: Input should be a finite number",
        ),
        (
            '"latency_us":1200.0',
            '"latency_us":0',
            "latency_us: Input should be greater than or equal to 0.001",
        ),
        ('"latency_us":1200.0', '"latency_us":null', "its status is ok"),
        ('"m":4096', '"m":"4096"', "workload.shape.m: Input should be a valid integer"),
        ('"arch":"sm_80"', '"arch":"../x"', "an arch such as sm_90"),
        ('"backend":"tvm",', "", "backend: Field required"),
        ('"uid":"', '"uid":"x', "line 5: it ranks"),
        ("+00:00", "", "with its zone"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(run, exported, tmp_path, old, new, message):
    assert old in exported[0]
    assert (
        message
        in imported(run, tmp_path, [exported[0].replace(old, new), *exported[1:]], status=2)[0]
    )


def test_a_trials_code_hash_survives(run, exported, tmp_path):
    lines = [line.replace('"versions":{}', '"versions":{"code":"0a1b"}') for line in exported]
    assert lines != exported
    assert imported(run, tmp_path, lines)[1] == lines


def test_other_bad_files(run, exported, tmp_path):
    edited = exported[0].replace("1200.0", "1.0")
    assert "a different record" in imported(run, tmp_path, [*exported, edited], status=2)[0]
    cut = gzip.compress("".join(exported).encode())[:-20]
    assert "is damaged" in imported(run, tmp_path, cut, status=2)[0]
    assert "line of 1 MiB" in imported(run, tmp_path, b" " * 2**21, status=2)[0]
    assert "is empty" in imported(run, tmp_path, b"\n", status=2)[0]
    assert "No such file" in run("db", "import", tmp_path / "none", status=2).err


def test_an_unknown_config_is_kept_as_data_and_names_no_kernel(run, exported, tmp_path):
    odd = [
        line.replace('"config":{"', f'"kernel":"{"0" * 32}","config":{{"$(x)":"../y","')
        for line in exported
    ]
    said, lines = imported(run, tmp_path, odd)
    assert "9 trials fit no template here" in said
    assert "$(x)" in lines[0] and "kernel" not in lines[0]
    (path,) = set(tmp_path.glob("*.db")) - {tmp_path / "tuner.db"}
    assert execute(path, "SELECT DISTINCT kernel FROM trials") == [(None,)]


def test_an_export_never_replaces_a_database(run, exported, db):
    before = db.read_bytes()
    assert "is a database" in run("db", "export", db, status=2).err
    assert db.read_bytes() == before
    assert "does not exist" in run("db", "export", "-", "--db", f"{db}x", status=2).err


@pytest.mark.parametrize("flags", [("-op", "silu"), ("--winners", "--dtype", "fp8")])
def test_an_export_that_matches_nothing_leaves_the_old_file(run, exported, tmp_path, flags):
    old = tmp_path / "last-week.jsonl"
    old.write_text("".join(exported))
    assert "nothing was written" in run("db", "export", old, *flags, status=2).err
    assert old.read_text() == "".join(exported)
    assert "nothing was written" in run("db", "export", f"{tmp_path}/new/", *flags, status=2).err


def test_csv_tables_go_in_a_folder_for_each_device_and_dtype(run, exported, db, tmp_path):
    store_race(db, GEMM.workload((64, 4096, 4096), "fp8"), 9, 10, replace(H100, name="=../../x"))
    run("db", "export", tmp_path / "tables", "--format", "csv")
    found = {str(p.relative_to(tmp_path / "tables")): p for p in tmp_path.rglob("*.csv")}
    assert found.keys() == {
        "nvidia-h100-80gb-hbm3/bf16/gemm.csv",
        "nvidia-a100-sxm4-80gb/bf16/gemm.csv",
        "x/fp8/gemm.csv",
    }
    (row,) = csv.DictReader(found["x/fp8/gemm.csv"].read_text().splitlines())
    assert (row["device"], row["shape"], row["vendor_us"]) == ("'=../../x", "64x4096x4096", "10.0")


@pytest.mark.parametrize("version", range(1, exports.FORMAT + 1))
def test_every_version_opens_whole(run, run_json, version):
    path = FIXTURES / f"export_v{version}.jsonl"
    run("db", "import", path)
    assert [(row["generated_us"], row["trials"]) for row in run_json("db", "best")] == [(14, 4)]
    if version == exports.FORMAT:
        assert run("db", "export", "-").out == path.read_text()
