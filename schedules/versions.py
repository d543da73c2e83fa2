"""The versions of the packages that a template's kernels depend on, on this machine."""

from functools import cache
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


def _toolkit_nvrtc_version() -> str | None:
    try:
        _, major, minor = nvrtc.library().nvrtcVersion()
    except ToolchainError:
        return None
    return f"{major}.{minor}"
