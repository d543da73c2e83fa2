"""What a template's kernels depend on, as it stands on this machine."""

from __future__ import annotations

import hashlib
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

from tuner.schedules.template import Template
from tuner.schedules.toolchain import nvrtc
from tuner.schedules.toolchain.errors import ToolchainError


@cache
def package_version(name: str) -> str | None:
    """The version of a distribution or of `nvrtc`, without importing it; None if it is absent."""
    from importlib import metadata

    try:
        return metadata.version("nvidia-cuda-nvrtc" if name == "nvrtc" else name)
    except metadata.PackageNotFoundError:
        return _toolkit_nvrtc_version() if name == "nvrtc" else None


def template_versions(template: Template[Any]) -> dict[str, str]:
    """The versions of those of a template's packages that are installed."""
    return {name: found for name in template.packages if (found := package_version(name))}


def source_hash(template: Template[Any]) -> str:
    """Changes with the content of a template's files, and not with their place or date."""
    return _hash_modules(template.sources)


@cache
def _hash_modules(modules: tuple[str, ...]) -> str:
    digest = hashlib.sha256()
    for module in sorted(modules):
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"a template lists the source {module}, which has no file")
        digest.update(Path(spec.origin).read_bytes().replace(b"\r\n", b"\n") + b"\0")
    return digest.hexdigest()[:16]


def _toolkit_nvrtc_version() -> str | None:
    try:
        _, major, minor = nvrtc.library().nvrtcVersion()
    except ToolchainError:
        return None
    return f"{major}.{minor}"
