"""What to do about the mistakes in TensorIR that TVM or Python report in their own terms."""

from collections.abc import Mapping

from tuner.frontend.equalities import CHOOSE

_POWER = 'multiply, or use T.pow on a value that is .astype("float32")'
_ADVICE = {
    "and / or / not": f"{CHOOSE}, T.min and T.max",
    "integer divisions": "/ takes a float, as in key / 4.0; for integers, use //",
    "for abs()": "use T.abs",
    "for ** or pow()": _POWER,
    "power only applies": _POWER,
    "must be real number": 'math takes no size or value; write T.sqrt(k.astype("float32"))',
    "IsArg(tensor)": "an input that it reads is missing from the list for create_prim_func",
}


def advice_on(error: Exception, others: Mapping[str, str] | None = None) -> str | None:
    """`others` has more advice, likewise by a sign in the error's text."""
    known = {**_ADVICE, **(others or {})}
    return next((own for sign, own in known.items() if sign in str(error)), None)
