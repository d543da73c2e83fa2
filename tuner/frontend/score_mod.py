"""`@tuner.score_mod`: from a TensorIR expression to a variant of attention."""

import inspect
from collections.abc import Callable
from typing import Any

from tuner.frontend.advice import advice_on
from tuner.frontend.equalities import strict_equalities
from tuner.ops.attention import scores
from tuner.ops.declared.nodes import ZERO, Node
from tuner.schedules.toolchain.checks import check_tvm

_PARAMETERS = "its parameters must be score, head, query, key, and any table to be indexed"
_ADVICE = {
    "packed_realize": "read the table as table[head, column]",
    "'Table'": _PARAMETERS,
    "has no len()": "it cannot index a torch tensor; read score_table, as a fifth parameter",
    "must be Tensor": "use T's functions, such as T.tanh, and not torch's",
    "for ** or pow()": "it has no powers; multiply, use T.exp, or put the values in score_table",
}


def score_mod(function: Callable[..., Any]) -> str:
    """Declare how attention changes each score, as `function(score, head, query, key)`.

    The score is a float32, and the others are int32. A fifth parameter is the `score_table`, to be
    read as `table[head]` or `table[head, column]`. The result is the formula as text.
    """
    check_tvm()
    from tvm import tirx

    from tuner.ops.declared.expressions import Expressions

    def load(buffer: Any, indices: list[Node], guards: object) -> Node:
        return Node("load", (*indices, ZERO)[:2], "table", "float")

    class Table:
        def __getitem__(self, at: Any) -> Any:
            rank = len(at) if isinstance(at, tuple) else 1
            if rank > 2:
                raise IndexError("a score table has a row and a column")
            return tirx.decl_buffer((2**31 - 1,) * rank, "float32")[at]

    reader = Expressions("fp32", load)
    reader.values = {tirx.Var(name, f"{own.kind}32"): own for name, own in scores.VARIABLES.items()}
    try:
        tables = [Table()] * (len(inspect.signature(function).parameters) > len(reader.values))
        with strict_equalities():
            result = function(*reader.values, *tables)
        if result is None or (found := reader.read(tirx.convert(result))).kind == "bool":
            raise ValueError("it must return a score; a mask is T.Select(seen, score, -math.inf)")
        if tables and not scores.reads_table(found):  # FlexAttention's has a batch second
            raise ValueError(_PARAMETERS)
        return scores.parse_score_mod("score_mod", scores.written(found))
    except Exception as error:  # whatever the user's code raises
        reason = advice_on(error, _ADVICE) or " ".join(str(error).split())[:300]
        raise ValueError(f"{getattr(function, '__name__', 'score_mod')}: {reason}") from error
