"""What a template's source hash follows."""

import json
import shutil

import pytest

from tests.helpers import ROOT, script

HASHES = """
import json, tuner.plugins
from tuner.schedules import TEMPLATES
from tuner.schedules.identity import source_hash
tuner.plugins.load_plugins()
print(json.dumps({name: source_hash(template) for name, template in TEMPLATES.items()}))
"""
PLUGIN = """
import tuner
from tuner.schedules import TEMPLATES

class Mine(type(TEMPLATES["cpu.gemm"])):
    name, sources = "mine.gemm", ("my_part",)

tuner.register_template(Mine())
"""


def hashes(root):
    return json.loads(script(HASHES, root=root, env={"TUNER_PLUGINS": "mine"}).stdout)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "tuner", root / "tuner", ignore=shutil.ignore_patterns("__pycache__"))
    (root / "mine.py").write_text(PLUGIN)
    (root / "my_part.py").write_text("TILE = 4\n")
    return root, hashes(root)


@pytest.mark.parametrize(
    ("file", "changed", "same"),
    [
        ("tuner/ops/gemm/options.py", "hopper.gemm cpu.gemv", "hopper.softmax cpu.add"),
        ("tuner/ops/core/dtypes.py", "hopper.gemm cpu.add cuda.dot", "vendor.cublaslt"),
        ("tuner/ops/weights/sparse/patterns.py", "hopper.sparse_gemm cpu.quantize_rows", ""),
        ("tuner/schedules/cuda/ptx/tma.py", "hopper.gemm hopper.attention_online", "cpu.gemm"),
        ("tuner/search/budget.py", "", "hopper.gemm cpu.gemm mine.gemm"),
        ("my_part.py", "mine.gemm", "cpu.gemm"),
    ],
)
def test_an_edit_reaches_the_templates_that_import_it(installed, file, changed, same):
    root, before = installed
    text = (root / file).read_text()
    (root / file).write_text(f"{text}\nEDITED = 1\n")
    try:
        after = hashes(root)
    finally:
        (root / file).write_text(text)
    differing = {name for name in before if before[name] != after[name]}
    assert differing >= {*changed.split()} and not differing & {*same.split()}
