"""Serving after damage, upgrades and edits, each in a fresh process."""

import json
import shutil

import pytest
import torch

import tuner
from tests.helpers import (
    GEMM,
    ROOT,
    assert_linear,
    cli,
    cli_json,
    execute,
    operands,
    place_vendor,
    script,
    stored_trials,
    with_mounts,
)
from tuner.schedules.template import Template

pytestmark = pytest.mark.slow

WORKLOAD = GEMM.workload((64, 128, 256), "fp32")
ONE = ("--shape", "64x128x256", "--dtype", "fp32")
CALL = "import torch as t, tuner; print(tuner.gemm(t.ones(64, 256), t.ones(128, 256)).min().item())"
NO_COMPILER = {"CC": "no-such-compiler"}


def call(**options):
    done = script(CALL, **options)
    assert done.stdout == "256.0\n"
    return done.stderr


@pytest.fixture
def kernels(tuned_cpu):
    return tuned_cpu.with_name("tuner.db.kernels")


@pytest.fixture
def reinstalled(tmp_path):
    """The package, copied to another place with new dates."""
    root = tmp_path / "site"
    shutil.copytree(
        ROOT / "tuner",
        root / "tuner",
        copy_function=shutil.copy,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    return root


def test_a_truncated_kernel_is_rebuilt_with_a_warning(kernels):
    for path in kernels.iterdir():
        path.write_bytes(path.read_bytes()[:5000])
    log = call()
    assert (log.count("is damaged"), log.count("compiling")) == (1, 1)
    assert call(env=NO_COMPILER) == ""


def test_an_unbuilt_winner_compiles_once_or_falls_back(kernels, tuned_cpu):
    shutil.rmtree(kernels)
    place_vendor(tuned_cpu, first=False)
    assert "no-such-compiler" in call(env=NO_COMPILER | {"TUNER_BACKENDS": ""})
    assert call().count("compiling") == 1
    assert call() == ""


@pytest.mark.gpu
def test_an_unbuilt_winner_is_not_compiled_under_capture(tune, monkeypatch):
    kernels = tune("cuda").with_name("tuner.db.kernels")
    shutil.rmtree(kernels)
    monkeypatch.setenv("TUNER_ON_MISS", "ignore")
    inputs = operands(64, 128, 256, torch.bfloat16, "cuda")
    inputs[0] @ inputs[1].T  # cuBLAS cannot start under capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tuner.gemm(*inputs)
    graph.replay()
    assert_linear(y, *inputs)
    assert not kernels.exists()
    assert_linear(tuner.gemm(*inputs), *inputs)
    assert len(list(kernels.iterdir())) == 1


def edit(root, name, old, new):
    path = root / "tuner" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_comments_and_docstrings_change_nothing(tuned_cpu, reinstalled):
    edit(reinstalled, "ops/tir/expressions.py", "\nimport", "\n# A remark.\nimport")
    edit(reinstalled, "ops/gemm/declaration.py", '"""The GEMM in', '"""A product in')
    done = cli("db", "best", "--format", "json", root=reinstalled)
    assert {row["stale"] for row in json.loads(done.stdout)} == {False}
    assert "comparing" not in done.stderr
    assert call(root=reinstalled, env=NO_COMPILER) == ""


def test_an_upgrade_that_leaves_the_code_the_same_keeps_trials_fresh(tuned_cpu, reinstalled):
    edit(reinstalled, "ops/gemm/declaration.py", "stored_k", "columns")
    edit(reinstalled, "ops/tir/epilogue.py", "rounded", "result")
    before = stored_trials(tuned_cpu, WORKLOAD)
    search = ("search", "--target", "cpu", "-op", "gemm", *ONE, "--trials", "2")
    (row,) = cli_json(*search, root=reinstalled)
    assert not row["stale"] and stored_trials(tuned_cpu, WORKLOAD) == before
    assert call(root=reinstalled, env=NO_COMPILER) == ""


def test_an_edited_part_is_stale_serves_on_and_seeds_the_next_search(tuned_cpu, reinstalled):
    edit(reinstalled, "ops/tir/epilogue.py", "T.cast(value, ", "T.cast(T.max(value, value - 1), ")
    assert cli_json("db", "best", *ONE, root=reinstalled)[0]["stale"]
    assert call(root=reinstalled, env=NO_COMPILER) == ""

    old = tuner.load("gemm", (64, 128, 256), "fp32", device="cpu").config
    search = ("search", "--target", "cpu", "-op", "gemm", *ONE, "--trials", "2")
    (row,) = cli_json(*search, root=reinstalled)
    assert (row["stale"], row["trials"]) == (False, 5)
    assert stored_trials(tuned_cpu, WORKLOAD)[-1].config == old


def test_a_renamed_knob_is_stale_and_the_call_still_works(tuned_cpu, reinstalled):
    for path in (reinstalled / "tuner/schedules/cpu").rglob("*.py"):
        path.write_text(path.read_text().replace("tile_k", "depth"))
    assert cli_json("db", "best", *ONE, root=reinstalled)[0]["stale"]
    assert call(root=reinstalled, env=NO_COMPILER) == ""


def test_another_compiler_is_stale(tuned_cpu):
    execute(tuned_cpu, "UPDATE provenances SET versions = replace(versions, '0.27', '0.26')")
    assert {row["stale"] for row in cli_json("db", "best")} == {True}


def test_a_kernel_of_another_calling_convention_is_built_anew(kernels, monkeypatch):
    before = set(kernels.iterdir())
    monkeypatch.setattr(Template, "convention", 99)
    inputs = operands(64, 128, 256, torch.float32, "cpu")
    assert_linear(tuner.gemm(*inputs), *inputs)
    assert len(set(kernels.iterdir()) - before) == 1


def test_serving_from_a_read_only_mount(tuned_cpu):
    folder = tuned_cpu.parent
    done = with_mounts(
        f"""
        mount --bind {folder} {folder} && mount -o remount,bind,ro {folder}
        python -c '{CALL}'
        TUNER_ON_MISS=ignore python -c '{CALL.replace("64", "640")}'
        tuner db best --format csv | wc -l
        tuner search --target cpu -op gemm --shape 8x8x8 || echo "status $?"
        """
    )
    assert done.stdout.splitlines() == ["256.0", "256.0", "6", "status 2"]
    miss, refusal = done.stderr.splitlines()
    assert "set TUNER_MISSES" in miss
    assert refusal.startswith(f"error: cannot use the database {tuned_cpu}")


@pytest.mark.parametrize(
    "edit",
    [
        {"config": json.dumps({"rows": "__import__('os').system('touch {marker}')"})},
        {"config": '["[bold]\\u001b[2J", 7]'},
        {"template": "os.system"},
        {"backend": "torch"},
    ],
)
def test_an_untrusted_record_is_never_run(kernels, tuned_cpu, tmp_path, edit):
    marker, ((column, value),) = tmp_path / "marker", edit.items()
    outside = shutil.copy(next(kernels.iterdir()), tmp_path / "outside.so")
    execute(
        tuned_cpu,
        f"UPDATE trials SET kernel = '../outside', {column} = ? WHERE backend = 'tvm'",
        value.replace("{marker}", str(marker)),
    )
    with pytest.raises(tuner.MissError):
        tuner.gemm(*operands(64, 128, 256, torch.float32, "cpu"))
    assert not marker.exists()
    assert str(outside) not in open("/proc/self/maps").read()  # noqa: SIM115
    assert len(cli_json("db", "best")) == 5
