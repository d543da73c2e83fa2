"""Programmatic dependent launch: a kernel starts while the one before it is still finishing.

Until `wait_for_previous`, the previous kernel may still be writing any operand, or reading the
output's memory. So before it a kernel may only set itself up and prefetch into L2, which returns
no data and cannot go stale.
"""

from tvm import tirx
from tvm.script import tirx as T

from tuner.ops import Workload, get_operator


def entry(main: tirx.PrimFunc, workload: Workload, early_start: bool) -> tirx.PrimFunc:
    """A traced kernel, with its workload's signature and its way of launching."""
    kernel = get_operator(workload.op).signed(main, workload)
    if not early_start:
        return kernel
    # TVM spells it so.
    return kernel.with_attr("tirx.kernel_launch_params", ["tirx.use_programtic_dependent_launch"])


@T.inline
def wait_for_previous() -> None:
    """Every thread calls this. The next kernel may then start, and wait in its turn."""
    T.ptx.griddepcontrol.wait()
    T.ptx.griddepcontrol.launch_dependents()
