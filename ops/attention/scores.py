"""A score modifier as text, such as `score+table(head,0)*float(key-query)`.

The text is part of a workload, so a stored one needs no plugin. It is only ever parsed.
"""

import ast
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from tuner.ops.declared.nodes import OPERATIONS, ZERO, Node, call, const, walk

NONE = "none"
VARIABLES = {
    name: Node("scalar", (), name, "float" if name == "score" else "int")
    for name in ("score", "head", "query", "key")
}
MATH = ("abs", "exp", "log", "sqrt", "tanh")
_MOST_TERMS = 100
_SIGNS = {
    "add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div, "floordiv": ast.FloorDiv,
    "mod": ast.Mod, "and_": ast.BitAnd, "or_": ast.BitOr,
    "lt": ast.Lt, "le": ast.LtE, "eq": ast.Eq, "ne": ast.NotEq,
}  # fmt: skip
_COMPARISONS = ("lt", "le", "eq", "ne")
_CALLS = dict.fromkeys((*MATH, "float"), 1) | {"min": 2, "max": 2, "select": 3, "table": 2}
_KNOWN = f"{', '.join(VARIABLES)}, + - * / // %, comparisons, & | ~, and {', '.join(_CALLS)}"


def parse_score_mod(name: str, value: object) -> str:
    """An option's parser, which gives each modifier one spelling."""
    if not (value is None or isinstance(value, str)):
        raise TypeError(f"{name} must come from @tuner.score_mod, not be a {type(value).__name__}")
    return NONE if str(value).strip().lower() == NONE else written(read(str(value)))


@lru_cache(256)
def read(text: str) -> Node:
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"score_mod is no expression ({error})") from None
    _check_size(sum(isinstance(each, ast.expr) for each in ast.walk(tree)))
    return _applied("float", _term(tree))


def _check_size(terms: int) -> None:
    if terms > _MOST_TERMS:
        raise ValueError(f"score_mod has {terms} terms; it may have {_MOST_TERMS}")


def _term(tree: ast.expr) -> Node:
    ops = {kind: op for op, kind in _SIGNS.items()}
    match tree:
        case ast.Constant(bool(number) | float(number)):
            return const(number)
        case ast.Constant(int(number)):
            return _applied("add", ZERO, const(number))
        case ast.Name(name) if name in VARIABLES:
            return VARIABLES[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return _applied("mul", const(-number), const(1))
        case ast.UnaryOp(ast.USub(), value):
            return _applied("mul", _term(value), const(-1))
        case ast.UnaryOp(ast.Invert(), value):
            return _applied("not", _term(value))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in ops:
            return _applied(ops[type(sign)], _term(left), _term(right))
        case ast.Compare(left, [ast.Gt() | ast.GtE() as sign], [right]):
            return _applied("lt" if isinstance(sign, ast.Gt) else "le", _term(right), _term(left))
        case ast.Call(ast.Name(op), args, []) if _CALLS.get(op) == len(args):
            return _applied(op, *map(_term, args))
    raise ValueError(f"score_mod has {ast.unparse(tree)!r}; it may have {_KNOWN}")


def _applied(op: str, *args: Node) -> Node:
    """Check the operands' kinds. As in Python, an integer beside a float becomes one."""
    kinds = [arg.kind for arg in args]
    conditions = len(args) if op in ("and_", "or_", "not") else int(op == "select")
    if [kind == "bool" for kind in kinds] != [at < conditions for at in range(len(args))]:
        raise ValueError(f"in score_mod, {op.rstrip('_')} cannot take {', '.join(kinds)}")
    if op in ("floordiv", "mod") and not (args[1].op == "const" and args[1].tag > 0):
        raise ValueError("in score_mod, // and % take a constant divisor above zero")
    if "float" in kinds and op in ("table", "floordiv", "mod"):
        raise ValueError(f"in score_mod, {op} takes integers")
    if op == "table":
        return Node("load", args, "table", "float")
    if "float" in kinds or op in (*MATH, "div", "float"):
        args = tuple(call("to_float", arg) if arg.kind == "int" else arg for arg in args)
    result = args[0] if op == "float" else call(op, *args)
    if result.op == "const" and result.kind == "int" and abs(result.tag) >= 2**31:
        raise ValueError(f"in score_mod, {result.tag} does not fit in 32 bits")
    return result


def written(root: Node) -> str:
    """The text that `read` takes."""
    trees, sizes = dict[Node, ast.expr](), dict[Node, int]()
    for node in walk(root):
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args)
        trees[node] = _tree(node, [trees[arg] for arg in node.args])
    _check_size(sizes[root])
    return ast.unparse(trees[root]).replace(" ", "")


def _tree(node: Node, args: list[ast.expr]) -> ast.expr:
    if node.op in ("const", "scalar"):
        return ast.Name(node.tag) if node.op == "scalar" else ast.Constant(node.tag)
    if node.op == "not":
        return ast.UnaryOp(ast.Invert(), args[0])
    if node.op not in _SIGNS:
        name = {"load": "table", "to_float": "float"}.get(node.op, node.op)
        return ast.Call(ast.Name(name), args, [])
    sign: Any = _SIGNS[node.op]()
    if node.op in _COMPARISONS:
        return ast.Compare(args[0], [sign], args[1:])
    return ast.BinOp(args[0], sign, args[1])


def reads_table(root: Node) -> bool:
    return any(node.op == "load" for node in walk(root))


def evaluated(root: Node, functions: Mapping[str, Callable[..., Any]], *variables: Any) -> Any:
    """In torch or TIR. `functions` has `const`, `load`, and what Python has no operator for."""
    values: dict[Node, Any] = dict(zip(VARIABLES.values(), variables, strict=True))
    for node in walk(root):
        if node not in values:
            args = [node.tag] if node.op == "const" else [values[arg] for arg in node.args]
            values[node] = (functions.get(node.op) or OPERATIONS[node.op])(*args)
    return values[root]
