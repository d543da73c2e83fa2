"""Templates from outside the package."""

import importlib.util
import os
from importlib import import_module
from typing import Any

from tuner.ops import OPERATORS
from tuner.schedules import TEMPLATES
from tuner.schedules.template import GeneratedTemplate, Template, VendorTemplate
from tuner.schedules.toolchain.checks import needs_tuning_half

_STATED = ("name", "op", "backend", "summary", "targets", "config_type", "packages")


def register_template(template: Template[Any]) -> None:
    """Let searches try a template, and calls use it. Do so before the first of either."""
    if not isinstance(template, GeneratedTemplate | VendorTemplate):
        raise TypeError(
            f"template must be an instance of GeneratedTemplate or VendorTemplate, not {template!r}"
        )
    kind = type(template)
    if missing := [name for name in _STATED if not hasattr(template, name)]:
        raise TypeError(f"{kind.__name__} must state its {', '.join(missing)}")
    is_inherited = getattr(kind, "trace", None) is GeneratedTemplate.trace
    if isinstance(template, GeneratedTemplate) and is_inherited and not template.kernel_module:
        raise TypeError(f"{kind.__name__} must define its trace")
    for module in template.sources:
        if importlib.util.find_spec(module) is None:
            raise ValueError(f"{kind.__name__}.sources has {module!r}, which is no module")
    for own in (kind, template.config_type):
        if own.__module__ == "__main__" or "<locals>" in own.__qualname__:
            raise ValueError(
                f"{own.__name__} must be at the top level of a module that workers can import"
            )
    if template.op not in OPERATORS:
        raise ValueError(f"{kind.__name__}.op is {template.op!r}; known: {', '.join(OPERATORS)}")
    holder = type(TEMPLATES.get(template.name, template))
    if (holder.__module__, holder.__qualname__) != (kind.__module__, kind.__qualname__):
        raise ValueError(f"the name {template.name!r} is taken by {holder.__name__}")
    if kind.__module__ not in template.sources:  # so that an edit makes its trials stale
        kind.sources = (*template.sources, kind.__module__)
    TEMPLATES[template.name] = template


def load_plugins() -> None:
    """Import the modules that TUNER_PLUGINS names, which register their templates."""
    for name in os.environ.get("TUNER_PLUGINS", "").replace(",", " ").split():
        try:
            import_module(name)
        except ImportError as error:
            fix = "install it, or add its folder to PYTHONPATH"
            if needs_tuning_half(error):
                fix = "a server leaves it out, and gets its operators from `tuner.bundled`"
            raise ValueError(
                f"TUNER_PLUGINS names {name!r}, which does not import ({error}); {fix}"
            ) from error
