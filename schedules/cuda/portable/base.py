"""What every portable CUDA template states."""

from tuner.schedules.template import C, GeneratedTemplate


class PortableTemplate(GeneratedTemplate[C]):
    family, targets, needs = "cuda", ("cuda",), ("mma",)
    needs_alignment = False
