"""What tests in several folders share."""

import json
import os
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tuner.ops import get_operator
from tuner.ops.core.dtypes import find_dtype
from tuner.schedules.device import Device, find_device
from tuner.search_db import Database

ROOT = Path(__file__).parent.parent
GEMM = get_operator("gemm")
TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
H100 = Device("cuda", "NVIDIA H100 80GB HBM3", "sm_90", 132, 227 << 10, 50 << 20)
H200 = replace(H100, name="NVIDIA H200")
A100 = Device("cuda", "NVIDIA A100-SXM4-80GB", "sm_80", 108, 163 << 10, 40 << 20)


def start(*arguments, env=None, root=ROOT, **options):
    """A Python process that imports the package from `root`."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    environment |= {name: str(value) for name, value in (env or {}).items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, cwd=root, **pipes | options)


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def cli(*arguments, status=0, **options):
    return finish(start("-m", "tuner", *arguments, **options), status)


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--format", "json", **options).stdout)


def script(code, status=0, **options):
    return finish(start("-c", textwrap.dedent(code), **options), status)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def processes_with(part, text):
    """The ids of those whose `environ` or `cmdline` holds this text."""
    found = set()
    for path in Path("/proc").glob(f"[0-9]*/{part}"):
        with suppress(OSError):
            if text.encode() in path.read_bytes():
                found.add(int(path.parent.name))
    return found


def operands(m, n, k, dtype, device, bias=False):
    """x, w and perhaps a bias, scaled as the operator's tolerance expects."""
    x, w = torch.randn(m, k, device=device), torch.randn(n, k, device=device) / k**0.5
    return [t.to(dtype) for t in ((x, w, torch.randn(n, device=device)) if bias else (x, w))]


def assert_linear(y, x, w, bias=None):
    """`y` is x @ w.T + bias, by a float64 computation that shares no code with the product."""
    expected = torch.nn.functional.linear(
        x.double(), w.double(), bias if bias is None else bias.double()
    )
    tolerance = GEMM.tolerance(GEMM.workload((1, 1, max(w.shape[1], 1)), find_dtype(x.dtype)))
    assert (y.dtype, y.device) == (x.dtype, x.device)
    torch.testing.assert_close(
        y.double(), expected, rtol=tolerance.relative, atol=tolerance.absolute
    )


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def values_of(codes):
    """In float64; fp4 by its table, low nibble first."""
    if codes.dtype != torch.float4_e2m1fn_x2:
        return codes.double()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=codes.device)
    pairs = codes.view(torch.uint8).long()
    return torch.cat([sizes, -sizes])[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)]


def with_mounts(shell_script, status=0):
    """Run a shell script in a mount namespace of its own; `tuner` and `python` are commands."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    prelude = (
        f'set -e\npython() {{ "{sys.executable}" "$@"; }}\ntuner() {{ python -m tuner "$@"; }}\n'
    )
    command = ["unshare", "-rm", "sh", "-c", prelude + textwrap.dedent(shell_script)]
    return script(f"import os; os.execvp('unshare', {command!r})", status)


def stored_trials(db, workload, target="cpu"):
    with Database(db) as database:
        return database.trials(find_device(target).to_json(), workload.to_json())


def stored_winner(db, workload, target="cpu"):
    with Database(db) as database:
        (winner,) = database.winners(**find_device(target).to_json(), **workload.to_json())
    return winner


def execute(db, statement, *values):
    """Edit a database behind the product's back."""
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def place_vendor(db, first):
    """Put torch first or last in every confirmation, whatever was measured."""
    vendor = "SELECT id FROM trials WHERE backend = 'torch'"
    execute(db, f"UPDATE standings SET rank = ? WHERE trial IN ({vendor})", -1 if first else 99)
