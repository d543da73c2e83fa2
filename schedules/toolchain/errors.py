"""Failures of the toolchain, apart by whose fault they are."""


class ToolchainError(RuntimeError):
    """This machine lacks something that compiling or loading needs. The message gives the fix."""


class CompileError(RuntimeError):
    """One config did not compile."""
