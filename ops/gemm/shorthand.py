"""`--dtype int4`, and the like, for the operators that take low-bit weights."""

from collections.abc import Sequence

from tuner.ops.core.operator import Operator
from tuner.ops.core.workload import Options
from tuner.ops.weights.lowbit.format import ONLY_WEIGHTS, find_codes


class TakesLowBit(Operator):
    """A format's name, given as a dtype, stands for that `w_dtype` with x in bf16."""

    def shorthand(self, dtype: object) -> Options:
        return {"w_dtype": codes} if (codes := find_codes(dtype)) in ONLY_WEIGHTS else {}

    def implied_dtype(self, target: str) -> str:
        return "bf16"

    def dtype_names(self) -> Sequence[str]:
        return (*self.dtypes, *ONLY_WEIGHTS)
