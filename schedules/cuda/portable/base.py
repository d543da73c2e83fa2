"""What every portable CUDA template states."""

from typing import ClassVar

from tuner.schedules.template import C, GeneratedTemplate


class PortableTemplate(GeneratedTemplate[C]):
    family, targets = "cuda", ("cuda",)
    needs: ClassVar[tuple[str, ...]] = ("mma",)
    needs_alignment = False
