"""The serving half installs beside each engine, and changes none of its versions."""

import subprocess
import sys

import pytest

from tests.engines.conftest import ENGINES
from tests.test_installing import source  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not ENGINES.exists(), reason="needs uv, which `make test-slow` installs"),
]


def resolved(*requirements):
    """Every package and its version, or None. uv fetches only metadata."""
    flags = "--no-header", "--no-annotate", "--prerelease=if-necessary-or-explicit", "--no-config"
    command = [ENGINES / "common/bin/uv", "pip", "compile", "-", "-p", sys.executable, *flags]
    done = subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)
    print(done.stderr)
    return None if done.returncode else {*done.stdout.splitlines()}


@pytest.mark.parametrize("engine", ["vllm==0.26.*", "vllm", "sglang"])
def test_it_changes_no_pin(source, engine):  # noqa: F811
    alone = resolved(engine)
    assert any(line.startswith("apache-tvm-ffi==0.1.1") for line in alone)
    beside = resolved(engine, str(source / "tools/serving"))
    assert alone < beside and not [line for line in beside if line.startswith("apache-tvm==")]
