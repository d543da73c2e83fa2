"""The layout, and what the docs must cover."""

import ast
import graphlib
import re

import pytest
import typer

import tuner
from tests.helpers import ROOT, script
from tuner.cli.main import app

FOLDERS = ("ops", "schedules", "search_db")
# A module may import from its own layer and from those before it.
LAYERS = [
    *("search_db", "ops", "schedules", "imports", "plugins", "candidates", "stored", "speedups"),
    *("workers", "freshness", "measure", "search", "runtime", "cluster", "api", "nn"),
    *("patching", "frontend", "files", "checkpoints", "integrations", "workloads"),
    *("reports", "database", "cli", "__main__"),
]
CUDA_LAYERS = ["layouts", "ptx", "collective", "signature", "portable", "sm90", "sm80"]


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(("tuner", *parts[parts[0] == "tuner" :])).removesuffix(".__init__")


@pytest.fixture(scope="module")
def sources():
    paths = (path for folder in ("tuner", *FOLDERS) for path in (ROOT / folder).rglob("*.py"))
    return {name_of(path): path.read_text() for path in paths}


@pytest.fixture(scope="module")
def imports(sources):
    """What each module imports from the others, inside its functions too."""
    return {
        module: {
            whole if whole in sources else whole.rpartition(".")[0]
            for node in ast.walk(ast.parse(text))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            for whole in [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")]
            if whole.startswith("tuner.")
        }
        - {"tuner"}
        for module, text in sources.items()
        if module != "tuner"
    }


def crossings(imports, package, layers):
    def layer(module):
        return layers.index(module.removeprefix(package).partition(".")[0])

    return [
        (module, other)
        for module, others in imports.items()
        for other in others
        if module.startswith(package) and other.startswith(package) and layer(other) > layer(module)
    ]


def test_imports_point_one_way(imports):
    assert crossings(imports, "tuner.", LAYERS) == []
    assert crossings(imports, "tuner.schedules.cuda.", CUDA_LAYERS) == []
    kernel_side = [m for m in imports if m.startswith(("tuner.ops", "tuner.schedules"))]
    assert not [m for m in kernel_side if any("search_db" in other for other in imports[m])]


def test_no_modules_import_each_other(imports):
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


def test_shared_parts_know_no_operator(imports):
    parts = [module for module in imports if re.search(r"cuda\.(ptx|collective)\.", module)]
    ops = {other.split(".")[2] for m in parts for other in imports[m] if ".ops." in other}
    assert ops == {"core", "tir"}


def test_private_names_are_in_two_modules_that_importing_does_not_load(sources):
    private = re.compile(r"torch\._C\b|(from|import) torch\S*(\.| import )_[a-z]|environ\._")
    users = [module for module, text in sources.items() if private.search(text)]
    assert sorted(users) == [f"tuner.ops.core.{own}_internals" for own in ("inductor", "torch")]
    done = script(
        f"import sys, torch, tuner; print(torch.ops.tuner.add, any(map(sys.modules.get, {users})))"
    )
    assert done.stdout == "tuner.add False\n"


def test_every_command_and_flag_is_documented():
    text = (ROOT / "docs/command-line.md").read_text()

    def words(command, name):
        yield name
        yield from (flag for parameter in command.params for flag in parameter.opts if "-" in flag)
        for child, subcommand in getattr(command, "commands", {}).items():
            yield from words(subcommand, f"{name} {child}")

    missing = [w for w in words(typer.main.get_command(app), "tuner") if f"`{w}" not in text]
    assert missing == []


def test_every_public_name_and_variable_is_documented(sources):
    text = (ROOT / "docs/python.md").read_text()
    variables = set(re.findall(r"TUNER_[A-Z_]+", "".join(sources.values())))
    assert all(getattr(tuner, name) for name in tuner.__all__)
    assert [name for name in (*tuner.__all__, *variables) if name not in text] == []
