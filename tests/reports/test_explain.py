"""`tuner explain` and `tuner profile`."""

import os

import pytest
import torch

from tests.helpers import A100, GEMM, H100, execute, place_vendor
from tests.records import store_race
from tuner.candidates import Candidate
from tuner.measure.results import Built
from tuner.ops import get_operator
from tuner.reports import nsight
from tuner.schedules import plain_template
from tuner.schedules.knobs import Config
from tuner.schedules.toolchain.errors import ToolchainError

ON_H100 = ("explain", "--device", "h100")
SMALL = GEMM.workload((64, 4096, 4096), "bf16")


@pytest.mark.parametrize(
    ("workload", "ours_us", "bound", "floor_us"),
    [
        (GEMM.workload((4096,) * 3, "bf16"), 180, "compute", 139),
        (GEMM.workload((1, 4096, 4096), "fp8"), 8, "memory", 5.01),
        (get_operator("rms_norm").workload((1, 4096), "bf16"), 1.3, "latency", 0.0073),
    ],
    ids=str,
)
def test_it_names_the_bound_and_the_share(run, run_json, db, workload, ours_us, bound, floor_us):
    store_race(db, workload, ours_us, 1.1 * ours_us)
    _, shape, dtype = str(workload).split()
    asked = (*ON_H100, "-op", workload.op, "--shape", shape, "--dtype", dtype)
    (row,) = run_json(*asked)
    assert (row["bound"], row["roofline"]) == (bound, pytest.approx(floor_us / ours_us, 0.01))
    assert "the runner-up takes 10.0% longer" in row["why"]
    assert [rival["backend"] for rival in row["rivals"]] == ["tvm", "torch", "tvm", "tvm"]
    text = " ".join(run(*asked).out.split())
    assert f"bound by {bound}" in text and ("of that roofline" in text) == (bound != "latency")


def test_it_says_when_a_neighbour_serves_and_when_nothing_does(run, run_json, db):
    store_race(db, SMALL, 14, 16)
    store_race(db, SMALL, 24, 26, A100)
    execute(db, "UPDATE provenances SET convention = 0")
    near, far = run_json(*ON_H100, "--shape", "50x4096x4096", "--shape", "512x4096x4096")
    assert (near["tuned_shape"]["m"], near["latency_us"], near["stale"]) == (64, 14, True)
    assert "nearest record" in near["why"] and "tuner db verify" in near["why"]
    assert far["backend"] == "torch" and "--shape 512x4096x4096 --dtype bf16" in far["why"]
    assert "A100" in run("explain", "--shape", "1x1x1", "--device", "nvidia", status=2).err
    assert "name a workload" in run(*ON_H100, status=2).err


def test_source_needs_no_gpu(run_json, db):
    store_race(db, SMALL, 14, 12)
    (row,) = run_json(*ON_H100, "--shape", "64x4096x4096", "--source")
    declaration, tir, code = row["source"].values()
    assert "prim_func" in declaration and "prim_func" in tir and "wgmma.mma_async" in code


def test_it_agrees_with_dispatch_and_measures_this_device(run_json, tuned, target):
    import tuner

    place_vendor(tuned, first=True)
    (row,) = run_json(
        "explain", "--target", target, "--shape", "60x128x256", "--dtype", "fp32", "--source"
    )
    kernel = tuner.load("gemm", (60, 128, 256), "fp32", device=target)
    assert (row["template"], row["config"]) == (kernel.template, kernel.config)
    assert "that may serve it" in row["why"]
    assert row["roofline"] > 0 and len(row["source"]) == 3


NCU_LOG = """==PROF== Connected to process 7 (/usr/bin/python3)
"ID","Kernel Name","Block Size","Grid Size","Metric Name","Metric Unit","Metric Value"
"0","main_kernel","(384, 1, 1)","(132, 1, 1)","gpu__time_duration.sum","ns","14,208"
"0","main_kernel","(384, 1, 1)","(132, 1, 1)","launch__grid_size","","132"
"0","main_kernel","(384, 1, 1)","(132, 1, 1)","lts__t_sector_hit_rate.pct","%","25.50"
"0","main_kernel","(384, 1, 1)","(132, 1, 1)","l1tex__t_sector_hit_rate.pct","%","n/a"
"1","merge(a, b)","(32, 1, 1)","(4, 1, 1)","gpu__time_duration.sum","ns","2,016"
"""


def profiled(folder, log, status=0):
    """By a stand-in for ncu, which needs a GPU."""
    ncu = folder / "ncu"
    ncu.write_text(f"#!/bin/sh\ncat > \"$3\" <<'END'\n{log}\nEND\nexit {status}\n")
    ncu.chmod(0o755)
    return nsight.profile(
        str(ncu), Built(Candidate(plain_template("gemm"), Config()), None), SMALL, H100
    )


def test_ncus_log_becomes_a_row_for_each_launch(tmp_path):
    first, second = profiled(tmp_path, NCU_LOG)
    assert [first[name] for name in ("duration_us", "grid", "l2_hit_rate", "l1_hit_rate")] == [
        14.208,
        132,
        0.255,
        None,
    ]
    assert (second["kernel"], second["duration_us"]) == ("merge(a, b)", 2.016)


def test_ncus_refusals_are_explained(run, tmp_path, monkeypatch):
    with pytest.raises(ToolchainError, match="NVreg_RestrictProfilingToAdminUsers"):
        profiled(tmp_path, "==ERROR== ERR_NVGPUCTRPERM - no permission", 1)
    with pytest.raises(ToolchainError, match=r"status 9.*driver is too old"):
        profiled(tmp_path, "==ERROR== The driver is too old", 9)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "GPUs only" in run("profile", "--shape", "1x1x1", "--target", "cpu", status=2).err
    (tmp_path / "ncu").unlink()
    if not os.path.exists("/usr/local/cuda/bin/ncu") and not {"CUDA_PATH", "CUDA_HOME"} & {
        *os.environ
    }:
        assert "ncu was not found" in run("profile", "--shape", "1x1x1", status=2).err


@pytest.mark.gpu
def test_a_kernel_is_profiled(run_json, tune):
    tune("cuda")
    row, *_ = run_json("profile", "--shape", "64x128x256", "--dtype", "bf16")
    assert None not in row.values()
    assert 1 < row["duration_us"] < 100 and 0 < row["occupancy"] <= 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the library may be there to ask")
def test_a_library_for_an_absent_gpu_is_not_said_to_refuse(run, monkeypatch):
    monkeypatch.delenv("TUNER_TABLES")
    asked = ("--device", "h100", "--shape", "64x4608x3584", "--option", "bias=true")
    printed = run("explain", *asked).out
    assert "needs that device" in printed and "refuses" not in printed
