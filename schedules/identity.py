"""What identifies a template's kernels: the code that shapes them, and the code that they are.

`source_hash` needs no compiler, and changes with any edit that might change a kernel. `code_hash`
needs a trace, and tells whether one kernel did change.
"""

from __future__ import annotations

import ast
import hashlib
import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuner.ops import get_operator
from tuner.schedules.device import Device
from tuner.schedules.knobs import Config
from tuner.schedules.template import GeneratedTemplate, Template

if TYPE_CHECKING:
    from tvm.tirx import PrimFunc

_PACKAGE = Path(__file__).parent.parent
# These import every operator or template. A kernel depends on its own operator alone.
_REGISTRIES = ("tuner", "tuner.ops", "tuner.schedules")
_KERNEL_SIDE = ("tuner.ops.", "tuner.schedules.")
_TOOLCHAIN = "tuner.schedules.toolchain."


@cache
def source_hash(template: Template[Any]) -> str:
    """A hash of the template's code and of all that it imports, without comments or docstrings."""
    own, others = _source_hash(template), [*map(source_hash, template.parts)]
    return _hash(repr((own, template.fingerprint, others))) if template.fingerprint else own


def _source_hash(template: Template[Any]) -> str:
    own = type(template).__module__
    if isinstance(template, GeneratedTemplate):
        op = get_operator(template.op)
        roots = own, template.kernel_module or own, type(op).__module__, op.declaration_module
        return _hash_modules((*roots, f"{_TOOLCHAIN}build", *template.sources), _KERNEL_SIDE)
    # Nothing is built from a vendor's template, so only the way it calls its library counts.
    return _hash_modules((own, *template.sources), ("tuner.schedules.vendor.",))


def code_hash(
    template: GeneratedTemplate[Any], config: Config, tir: PrimFunc, device: Device
) -> str:
    """A hash of a kernel's TIR, whatever its variables are called, and of how that is compiled."""
    import tvm_ffi

    target = template.cuda_arch(device) if device.target == "cuda" else device.arch
    toolchain = _hash_modules((f"{_TOOLCHAIN}build", *template.sources), (_TOOLCHAIN,))
    lowering = template.pipeline, sorted(template.pass_config.items()), target, toolchain
    return _hash(repr((template.name, config.to_json(), tvm_ffi.structural_hash(tir), lowering)))


def _hash_modules(roots: Iterable[str], followed: tuple[str, ...]) -> str:
    """Hash some modules, and all that they import from the `followed` packages."""
    hashes, waiting = {}, list(roots)
    while waiting:
        if (module := waiting.pop()) not in hashes and (path := _file_of(module)):
            hashes[module], imports = _read(path)
            waiting += (name for name in imports if name.startswith(followed))
    return _hash(repr(sorted(hashes.values())))


@cache
def _file_of(module: str) -> Path | None:
    """Find a module's file. A registry has none, nor has a name that is not a module."""
    if module in _REGISTRIES:
        return None
    if module.startswith(_KERNEL_SIDE):  # found without importing it, which may load TVM
        path = _PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
        return path if path.is_file() else None
    spec = importlib.util.find_spec(module)
    return Path(spec.origin) if spec and spec.origin else None


@cache
def _read(path: Path) -> tuple[str, list[str]]:
    """A file's hash, and the names that it imports anywhere."""
    imports: list[str] = []
    words: list[str] = []

    def add(node: object) -> None:
        """Serialise the tree. Unlike `ast.dump`, this is the same under every Python version."""
        if isinstance(node, list):
            for item in node:
                add(item)
        elif not isinstance(node, ast.AST):
            words.append(repr(node))
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            if isinstance(node, ast.ImportFrom):
                module = node.module or ""
                imports.extend((module, *(f"{node.module}.{alias.name}" for alias in node.names)))
            elif isinstance(node, ast.Import):
                imports.extend(alias.name for alias in node.names)
            words.append(type(node).__name__)
            for name in node._fields:
                if (value := getattr(node, name, None)) is not None:
                    add(value)
            words.append(")")

    add(ast.parse(path.read_bytes()))
    return _hash(" ".join(words)), imports


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
