"""Installed outside the checkout, the package does its main job."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.helpers import ROOT
from tuner.schedules.toolchain.launcher.sources import build_name

pytestmark = pytest.mark.slow

FOLDERS = ("tuner", "ops", "schedules", "search_db")
CALL = """
import torch, tuner
assert "fresh" in tuner.__file__
print(tuner.gemm(torch.ones(8, 32), torch.ones(16, 32)).min().item())
"""


def run(*command, cwd, **variables):
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=kept | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    folder, caches = tmp_path / "source", shutil.ignore_patterns("__pycache__", "*.so")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
    shutil.copytree(ROOT / "tools/serving", folder / "tools/serving")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def assert_it_works(requirement, folder):
    """In an environment that borrows this one's dependencies, but not its editable install."""
    fresh = folder / "fresh"
    venv.create(fresh, symlinks=True)
    site = next(fresh.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, tuner = fresh / "bin/python", fresh / "bin/tuner"
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", *flags, requirement, cwd=folder)
    asked = "--target", "cpu", "-op", "gemm", "--shape", "8x16x32", "--trials", "2", "--jobs", "1"
    (row,) = json.loads(run(tuner, "search", *asked, "--format", "json", cwd=folder))
    assert row["generated_us"] > 0
    assert (
        run(python, "-c", CALL, cwd=folder, TUNER_ON_MISS="error", TUNER_BACKENDS="tvm") == "32.0\n"
    )


def test_a_wheel_holds_every_file_and_works(source, tmp_path):
    expected = {
        "tuner/" + str(path.relative_to(source)).removeprefix("tuner/")
        for name in FOLDERS
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        (built,) = {name for name in wheel.namelist() if ".dist-info" not in name} ^ expected
    assert built.endswith(f"/launcher/{build_name()}.abi3.so")
    assert_it_works(path, tmp_path)


@pytest.mark.parametrize("installed", ["xgboost", None])
def test_the_xgboost_that_is_there_is_not_overwritten(source, tmp_path, installed):
    venv.create(fresh := tmp_path / "fresh", symlinks=True)
    if installed:
        (record := next(fresh.glob("lib/*/site-packages")) / "xgboost-3.0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: xgboost\nVersion: 3.0\n")
    flags = "--dry-run", "--no-deps", "--no-index", "--no-build-isolation", "-q", "--report", "-"
    tools = {"PYTHONPATH": sysconfig.get_path("purelib")}
    report = run(
        fresh / "bin/python", "-m", "pip", "install", *flags, source, cwd=tmp_path, **tools
    )
    required = json.loads(report)["install"][0]["metadata"]["requires_dist"]
    assert [name for name in required if "xgboost" in name] == [
        f"{installed or 'xgboost-cpu'}>=2.1"
    ]


def test_a_git_url_works(source, tmp_path):
    for step in ("init -q", "add -A", "-c user.name=test -c user.email=test commit -qm test"):
        run("git", *step.split(), cwd=source)
    assert_it_works(f"git+{source.as_uri()}", tmp_path)
