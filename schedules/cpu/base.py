"""What every generated template for a CPU states."""

from tuner.schedules.template import C, GeneratedTemplate


class CpuTemplate(GeneratedTemplate[C]):
    family, targets, packages = "cpu", ("cpu",), ("apache-tvm",)
    needs_alignment = False
