"""Serving from a bundle, and from the tables that come with the package."""

import gzip
import platform
import shutil
from pathlib import Path

import pytest
import torch

import tuner
from tests.helpers import (
    GEMM,
    H100,
    H200,
    assert_linear,
    execute,
    finish,
    operands,
    start,
    with_mounts,
)
from tests.records import store_race
from tools import ship_tables
from tools.benchmark.suites import LAYERS
from tuner.api.torch_ops import define
from tuner.candidates import Candidate
from tuner.frontend.registry import unregister
from tuner.runtime.lookup import Lookup
from tuner.schedules.device import Device
from tuner.search.history import History
from tuner.search_db import Database, bundles, shipped, validation
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads

SERVER = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None, xgboost=None, cuda=None, typer=None)
from tuner.schedules import versions
versions.package_version = lambda name: None
import torch, tuner
print(tuner.gemm(torch.ones(60, 256), torch.ones(128, 256)).min().item())
"""


def test_a_bundle_serves_read_only_with_no_compiler(run, tuned_cpu, tmp_path):
    bundle = tmp_path / "made"
    execute(tuned_cpu, "UPDATE trials SET kernel = NULL")  # as if they were imported
    assert "5 winners" in run("bundle", bundle).err
    shutil.rmtree(tuned_cpu.with_name("tuner.db.kernels"))
    moved = bundle.rename(tmp_path / "moved")
    (tmp_path / "server.py").write_text(SERVER)
    done = with_mounts(
        f"""
        mount --bind {moved} {moved} && mount -o remount,bind,ro {moved}
        TUNER_DB={moved} CC=no-such-compiler PATH= python {tmp_path}/server.py
        """
    )
    assert (done.stdout, done.stderr) == ("256.0\n", "")


def test_a_bundle_is_added_to_and_nothing_else_is_overwritten(run, run_json, tuned_cpu, tmp_path):
    for dtype, count in (("fp16", 1), ("fp32", 3), ("fp32", 3)):
        run("bundle", tmp_path / "bundle", "--dtype", dtype)
        assert len(run_json("db", "best", "--db", tmp_path / "bundle")) == count
    execute(tuned_cpu, "UPDATE provenances SET versions = replace(versions, '0.27', '0.26')")
    assert "5 winners are stale" in run("bundle", tmp_path / "bundle").err
    assert "is no bundle's" in run("bundle", tmp_path, status=2).err
    assert "is a file" in run("bundle", tuned_cpu, status=2).err


def test_a_newer_bundle_is_refused_by_name(run, db):
    db.with_name("bundle.json").write_text('{"tir-tuner bundle": 99}')
    assert "a bundle of format 99" in run("explain", "-op", "silu", status=2).err
    with pytest.warns(tuner.MissWarning, match="a bundle of format 99"):
        tuner.silu(torch.ones(3))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernel is for x86-64")
@pytest.mark.parametrize("version", range(1, bundles.FORMAT + 1))
def test_every_version_still_serves(version, monkeypatch, tmp_path):
    folder = Path(__file__).parent / f"fixtures/bundle_v{version}"
    if not folder.exists():
        shutil.unpack_archive(f"{folder}.tar.xz", folder := tmp_path / "bundle")
    monkeypatch.setenv("TUNER_DB", str(folder))
    for name, value in (("TUNER_ON_MISS", "error"), ("TUNER_BACKENDS", "tvm"), ("CC", "none")):
        monkeypatch.setenv(name, value)
    any_x86 = Device("cpu", "any x86-64", "x86_64", 1)
    monkeypatch.setattr("tuner.runtime.dispatch.cpu_device", lambda threads: any_x86)
    x, y = torch.randn(2, 100)
    assert torch.equal(tuner.add(x, y), x + y)
    if version > 1:
        assert torch.equal(tuner.bundled("difference")(x, y), x - y)
        unregister("difference")
        define(None, "difference")


def test_shipped_tables_serve_until_the_database_has_its_own(
    run_json, tuned_cpu, tmp_path, monkeypatch
):
    workload = GEMM.workload((64, 4096, 4096), "bf16")
    store_race(tuned_cpu, workload, 14, 16)
    for device in ("h100", run_json("db", "best", "--target", "cpu")[0]["device"][:3]):
        ship_tables.main(device, tmp_path / "tables")
    own = tmp_path / "new" / "tuner.db"
    monkeypatch.setenv("TUNER_TABLES", str(tmp_path / "tables"))
    monkeypatch.setenv("TUNER_DB", str(own))
    inputs = operands(50, 128, 256, torch.float32, "cpu")
    assert_linear(tuner.gemm(*inputs), *inputs)

    assert run_json("db", "best") == []
    (row,) = run_json("db", "best", "--device", "H100")
    assert (row["device"], row["generated_us"], row["trials"]) == (H100.name, 14, 2)
    assert (
        "shipped table"
        in run_json("explain", "--shape", "64x4096x4096", "--device", "h100")[0]["why"]
    )
    assert not own.exists()
    store_race(own, workload, 20, 21)
    assert run_json("db", "best", "--device", "h100")[0]["generated_us"] == 20
    assert run_json("explain", "--shape", "60x4096x4096", "--device", "h100")[0]["latency_us"] == 20


def test_a_race_of_torch_alone_does_not_hide_a_shipped_winner(run_json, db, tmp_path, monkeypatch):
    workload, asked = GEMM.workload((64, 4096, 4096), "bf16"), ("--device", "h100")
    store_race(tmp_path / "source.db", workload, 14, 16)
    ship_tables.main("h100", tmp_path / "tables", str(tmp_path / "source.db"))
    monkeypatch.setenv("TUNER_TABLES", str(tmp_path / "tables"))
    store_race(db, workload, 99, 17)
    execute(db, "DELETE FROM standings WHERE rank > 0")
    assert run_json("db", "best", *asked)[0]["latency_us"] == 14
    offer = Lookup(db).serving(workload, H100)
    assert (offer.is_shipped, offer.standing.latency_us) == (True, 14)
    with Database(tmp_path / "empty.db") as database:  # and a search starts from it
        assert History(database, workload, H100).seeds() == [Candidate.of(offer.standing.trial)]


def test_each_table_serves_every_preset_with_a_generated_kernel(db, monkeypatch):
    monkeypatch.delenv("TUNER_TABLES")
    monkeypatch.setenv("TUNER_BACKENDS", "tvm")
    patched = Request("cuda", via=["patch"])
    lookup, workloads = Lookup(db), list_workloads(patched, model_names=list(LAYERS))
    for card in (H100, H200):
        offers = [lookup.serving(workload, card) for workload in workloads]
        assert [offer and offer.tuned for offer in offers] == workloads
    assert sum(path.stat().st_size for path in shipped.FOLDER.iterdir()) < ship_tables.MOST_BYTES


def test_the_packages_tables_are_valid_and_are_read_without_validation(monkeypatch):
    monkeypatch.setenv("TUNER_TABLES", "")
    script = (
        "import sys; sys.modules['pydantic'] = sys.modules['chardet'] = None;"
        "import tuner.cli.main, tuner.runtime.dispatch; from tuner.search_db import shipped;"
        "assert all(entry.winner for entry in shipped.shipped('h100'))"
    )
    finish(start("-c", script))
    for path in shipped.FOLDER.iterdir():
        with path.open("rb") as file:
            validated = validation.read(validation.numbered_lines(path.name, file))
        entries = shipped.shipped(path.name.removesuffix(shipped.SUFFIX))
        assert validated == [entry.batch for entry in entries]


def test_a_users_table_is_validated(db, tmp_path, monkeypatch):
    store_race(db, GEMM.workload((64, 4096, 4096), "bf16"), 14, 16)
    ship_tables.main("h100", tmp_path / "tables")
    (path,) = (tmp_path / "tables").iterdir()
    text = gzip.decompress(path.read_bytes())
    path.write_bytes(gzip.compress(text.replace(b'"noise":', b'"noise":"x","was":')))
    monkeypatch.setenv("TUNER_TABLES", str(path.parent))
    (entry,) = shipped.shipped("h100")
    with pytest.raises(ValueError, match=r"gz, line \d: standings\.0\.noise: "):
        _ = entry.winner


def test_stale_tables_are_not_shipped(db, tmp_path):
    store_race(db, GEMM.workload((64, 4096, 4096), "bf16"), 14, 16)
    execute(db, "UPDATE provenances SET convention = 0")
    with pytest.raises(ValueError, match="1 winners are stale"):
        ship_tables.main("h100", tmp_path / "tables")
