"""The parameters of a kernel that is written in TIRx. Sizes and strides are run-time values."""

from collections.abc import Sequence
from functools import partial

from tvm import tirx

from tuner.ops import Workload, get_operator
from tuner.ops.tir.parameters import parameter
from tuner.schedules.cuda.layouts import TMA_ALIGNMENT

argument = partial(parameter, align=TMA_ALIGNMENT)  # as vector loads and TMA need it


def size(name: str) -> tirx.Var:
    return tirx.Var(name, "int32")


def scratch_argument() -> tirx.Buffer:
    return argument("scratch", (tirx.Var("scratch_bytes", "int64"),), "int8")


def entry(
    main: tirx.PrimFunc, workload: Workload, pdl: bool, extras: Sequence[str] = ()
) -> tirx.PrimFunc:
    """Keep only the workload's operands and the `extras` as parameters, and enable PDL if asked."""
    return launched(get_operator(workload.op).signed(main, workload, extras), pdl)


def launched(kernel: tirx.PrimFunc, pdl: bool) -> tirx.PrimFunc:
    launch = ["tirx.use_programtic_dependent_launch"]  # TVM spells it so
    return kernel.with_attr("tirx.kernel_launch_params", launch) if pdl else kernel
