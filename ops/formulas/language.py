"""Formulas, which are written like one Python expression: `(s:=e0+e1,c0*s*rsqrt(mean(s*s)))`.

A tuple gives several results. The text is only ever parsed, since it may come from any table.
"""

import ast
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from tuner.ops.declared.nodes import Node, const, walk

MOST_CHARACTERS, _MOST_DEPTH = 1000, 64
UNARY = ("abs", "cos", "erf", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")
REDUCTIONS = ("amax", "mean", "sum")  # along the last dimension, as are slices and `cat`
_ARITIES = dict.fromkeys((*UNARY, *REDUCTIONS), 1) | dict.fromkeys(("max", "min", "cat"), 2)
_SIGNS = {"add": ast.Add, "sub": ast.Sub, "mul": ast.Mult, "div": ast.Div}


def term(op: str, *args: Node, tag: object = None) -> Node:
    """A function of other terms, `neg`, a `slice` with its bounds, or an `operand` by name."""
    if op == "neg" and args[0].op == "const":
        return const(-args[0].tag)
    return Node(op, args, tag, "float")


def operands_of(*terms: Node) -> list[str]:
    return [each.tag for each in walk(*terms) if each.op == "operand"]


def parse_formula(name: str, value: object) -> str:
    """An option's parser, which gives each formula one spelling."""
    return written(read(str(value)))


@lru_cache(1024)
def read(text: str) -> tuple[Node, ...]:
    """A term for each result."""
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"a formula has at most {MOST_CHARACTERS} characters, not {len(text)}")
    named: dict[str, Node] = {}

    def visit(tree: ast.expr) -> Node:
        match tree:
            case ast.Constant(int(number) | float(number)) if abs(number) < 2.0**128:
                return const(float(number))
            case ast.Name(name):
                return named.get(name) or term("operand", tag=name)
            case ast.NamedExpr(ast.Name(name), value):
                named[name] = visit(value)
                return named[name]
            case ast.UnaryOp(ast.USub(), value):
                return term("neg", visit(value))
            case ast.BinOp(left, sign, right) if type(sign) in _SIGNS.values():
                op = next(op for op, kind in _SIGNS.items() if kind is type(sign))
                return term(op, visit(left), visit(right))
            case ast.Call(ast.Name(op), args, []) if _ARITIES.get(op) == len(args):
                return term(op, *map(visit, args))
            case ast.Call(ast.Name(op), args, []) if op in _ARITIES:
                raise ValueError(f"in a formula, {op} takes {_ARITIES[op]}, not {len(args)} values")
            case ast.Subscript(
                value, ast.Slice(ast.Constant(int(first)), ast.Constant(int(end)), None)
            ):
                return term("slice", visit(value), tag=(int(first), int(end)))
        raise ValueError(
            f"the formula has {ast.unparse(tree)!r}; it may have operands, numbers, + - * /,"
            f" slices such as [0:32], and {', '.join(_ARITIES)}"
        )

    try:
        whole = ast.parse(text.strip(), mode="eval").body
        if _depth(whole) > _MOST_DEPTH:
            raise ValueError(f"the formula is nested too deeply: over {_MOST_DEPTH} levels")
        results = tuple(map(visit, whole.elts if isinstance(whole, ast.Tuple) else [whole]))
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"the formula {text!r} is no expression ({error})") from None
    if not results:
        raise ValueError("the formula has no result")
    return results


def _depth(tree: ast.AST) -> int:
    return 1 + max(map(_depth, ast.iter_child_nodes(tree)), default=0)


def written(results: Sequence[Node]) -> str:
    """The text that `read` takes. A term that is used twice is given a name."""
    uses = Counter([*results, *(arg for each in walk(*results) for arg in each.args)])
    names: dict[Node, str] = {}

    def visit(each: Node) -> ast.expr:
        if each.op == "const":
            size = abs(each.tag)
            number = ast.Constant(int(size) if size % 1 == 0 and size < 1e6 else size)
            return number if math.copysign(1, each.tag) > 0 else ast.UnaryOp(ast.USub(), number)
        if each.op == "operand" or each in names:
            return ast.Name(names.get(each, each.tag))
        args = [*map(visit, each.args)]
        tree: ast.expr = ast.Call(ast.Name(each.op), args, [])
        if each.op in _SIGNS:
            tree = ast.BinOp(args[0], _SIGNS[each.op](), args[1])
        elif each.op == "neg":
            tree = ast.UnaryOp(ast.USub(), args[0])
        elif each.op == "slice":
            tree = ast.Subscript(args[0], ast.Slice(*map(ast.Constant, each.tag)))
        if uses[each] == 1:
            return tree
        names[each] = f"s{len(names)}"
        return ast.NamedExpr(ast.Name(names[each]), tree)

    trees = [*map(visit, results)]
    return ast.unparse(ast.Tuple(trees) if trees[1:] else trees[0]).replace(" ", "")
