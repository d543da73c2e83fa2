"""How to compute: the templates of every operator, by name."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from tuner.ops import operators_of
from tuner.ops.declared.base import BuiltIn
from tuner.ops.formulas.base import FormulaOperator
from tuner.schedules.generic.registry import built_in_templates, formula_templates
from tuner.schedules.template import GENERATED, Template, TorchTemplate
from tuner.schedules.vendor.baseline import Baseline

__all__ = [
    "GENERATED", "TEMPLATES", "baselines_of", "parse_backends", "plain_template", "templates_of",
]  # fmt: skip

# Each of these modules lists its own `TEMPLATES`, so a new template needs no entry here.
_MODULES = (
    "vendor/pytorch/[!_]*.py",
    *(f"{folder}/**/space.py" for folder in ("vendor", "cuda", "cpu")),
    "vendor/baselines/[!_]*.py",
)
_FOLDER = Path(__file__).parent

TEMPLATES: dict[str, Template[Any]] = {
    template.name: template
    for pattern in _MODULES
    for path in sorted(_FOLDER.glob(pattern), reverse=True)  # the most specialised come first
    for name in [".".join(path.relative_to(_FOLDER).with_suffix("").parts)]
    for template in import_module(f"{__name__}.{name}").TEMPLATES
}
TEMPLATES |= {t.name: t for op in operators_of(BuiltIn) for t in built_in_templates(op, TEMPLATES)}
TEMPLATES |= {
    t.name: t for op in operators_of(FormulaOperator) for t in formula_templates(op, TEMPLATES)
}


def templates_of(op: str, backends: Iterable[str] | None = None) -> list[Template[Any]]:
    """The templates that compete to serve an operator, from the given backends or all."""
    return [t for t in _registered(op, backends) if not isinstance(t, Baseline)]


def baselines_of(op: str, backends: Iterable[str] | None = None) -> list[Template[Any]]:
    """The templates that are timed only for comparison, and use none of a search's trials."""
    return [t for t in _registered(op, backends) if isinstance(t, Baseline)]


def _registered(op: str, backends: Iterable[str] | None) -> list[Template[Any]]:
    wanted = None if backends is None else set(backends)
    return [t for t in TEMPLATES.values() if t.op == op and (wanted is None or t.backend in wanted)]


def plain_template(op: str) -> TorchTemplate:
    """The torch template that every operator has."""
    return cast(TorchTemplate, TEMPLATES.get(f"fallback.{op}") or TEMPLATES[f"vendor.torch_{op}"])


def parse_backends(names: str | Iterable[str] | None, where: str) -> frozenset[str] | None:
    """Read `tvm,torch` or a list of names. None, like `all` or no name, means every backend."""
    text = names if isinstance(names, str) else ",".join(map(str, names or ()))
    wanted = frozenset(text.lower().replace(",", " ").split())
    known = sorted({t.backend for t in TEMPLATES.values()})
    for name in sorted(wanted - {*known, "all"}):
        raise ValueError(f"{where} names the unknown backend {name!r}; known: {', '.join(known)}")
    return None if not wanted or "all" in wanted else wanted
