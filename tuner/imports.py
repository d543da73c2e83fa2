"""Import TVM without the packages that it takes only because they are there."""

import sys
from importlib import import_module


def import_lightly(name: str, *others: str) -> None:
    """Without `others`, and without ml_dtypes, whose release 0.7 takes 0.9 s to load.

    TVM then cannot convert NumPy arrays of narrow types, so this is only for a process of ours.
    """
    hidden = [other for other in ("ml_dtypes", *others) if other not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import_module(name)
    finally:
        for other in hidden:
            del sys.modules[other]
