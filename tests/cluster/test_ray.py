"""Real Ray clusters, in a network namespace of their own."""

import json
import socket
import subprocess
import sys
import tempfile

import pytest
import torch

import tuner
from tests.helpers import assert_linear, cli, execute, operands, script

pytestmark = pytest.mark.slow

SEARCH = ("search", "--target", "cpu", "-op", "gemm", "--format", "json")


def on_ray(scenario, *flags, search=SEARCH):
    """The winners and the log."""
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    command = ["unshare", "-rn", sys.executable, "-m", "tests.cluster.loopback", scenario]
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        done = script(
            f"import os; os.execvp('unshare', {[*command, *search, *flags]!r})",
            env={"HOME": folder, "RAY_TMPDIR": folder},
        )
    rows, log, unroutable = json.loads(done.stdout.splitlines()[-1])
    assert unroutable == 0
    assert "Traceback" not in log
    return rows, log


def test_a_killed_nodes_work_is_done_again(db):
    shapes = [flag for m in (32, 40, 48) for flag in ("--shape", f"{m}x64x96")]
    rows, log = on_ray("two_nodes", *shapes, "--trials", "8")
    assert log.count("is lost") == 1
    assert [(row["shape"]["m"], row["trials"]) for row in rows] == [(32, 8), (40, 8), (48, 8)]
    assert all(row["generated_us"] > 0 for row in rows)
    assert execute(db, "SELECT units FROM devices") == [(1,)]  # a node's, and not the driver's
    assert execute(db, "SELECT count(DISTINCT workload || template || config) FROM trials") == [
        (24,)
    ]


def test_a_local_clusters_kernels_serve_here(monkeypatch):
    (row,), _ = on_ray("local", "--shape", "32x64x96", "--trials", "1", "--backend", "tvm")
    assert row["backend"] == "tvm"
    for name, value in (("TUNER_ON_MISS", "error"), ("CC", "no-such-compiler")):
        monkeypatch.setenv(name, value)
    x, w = operands(32, 64, 96, torch.float32, "cpu")
    assert_linear(tuner.gemm(x, w), x, w)


def test_a_declared_operator_is_tuned_on_a_cluster(monkeypatch):
    monkeypatch.setenv("TUNER_PLUGINS", "examples.operators")
    search = [word.replace("gemm", "geglu") for word in SEARCH]
    (row,), _ = on_ray("local", "--shape", "8x512", "--trials", "1", search=search)
    assert row["template"] == "cpu.map.geglu"


def test_a_bad_address_is_refused_at_once(db):
    assert "takes HOST:PORT" in cli(*SEARCH, "--ray", "head node", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    assert "no Ray cluster answers" in cli(*SEARCH, "--ray", address, status=2).stderr
    assert not db.exists()
