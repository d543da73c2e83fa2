"""Whose fault a failure is. Its text decides, so stored failures are judged as new ones are."""

import re

_MACHINE = re.compile(
    "|".join(
        (
            # Memory that another program holds. Linux's out-of-memory killer sends SIGKILL.
            "MemoryError", "out of memory", "allocate memory", "ALLOC_FAILED", "bad_alloc",
            "died of SIG(KILL|TERM)",
            # The C compiler, which only links what TVM has compiled, and NVRTC's own files.
            r"(^|: )/[^:]+ failed: ", "cannot open source file", "nvrtc-builtins",
            # The disk, and a mount that forbids running code.
            "No space left", "Too many open files", "cannot open shared object",
            "failed to map segment",
            # The card and its driver.
            "uncorrectable ECC", "busy or unavailable", "driver version is insufficient",
        )
    )
)  # fmt: skip


def blames_machine(error: str | None) -> bool:
    """Return whether an error comes from a machine's state, and so says nothing of a config."""
    return bool(error and _MACHINE.search(error))
