"""The toolchain's errors, which tell a fault of the machine from a fault of one config."""


class MachineError(RuntimeError):
    """This machine could not do the work just now, which says nothing against any config."""


class ToolchainError(MachineError):
    """This machine lacks something that compiling or loading needs. The message gives the fix."""


class CompileError(RuntimeError):
    """One config did not compile."""
