"""Read what a module's `forward` computes, and remember all that the answer rests on.

The code runs on a symbol. Its `self`, globals and closure are stand-ins, which note each value that
it reads. So it can change nothing, no other thread notices, and the formula stays true for as long
as the same reads give the same values.
"""

import dis
import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tuner.ops.core import torch_internals
from tuner.patching.formulas import (
    FUNCTIONS,
    Formula,
    Opaque,
    Symbol,
    Tape,
    Untraceable,
    X,
    is_call,
    is_constant,
    parts_of,
    term,
)

_Reader = Callable[[Any, Any], Any]
# Which earlier value was read from, how, by what key, the answer or else its type, and which.
_Read = tuple[int, _Reader, Any, Any, bool]

MARK = "_tuned_forward"  # the attribute in which a patched module has its tuned forward

_CALL = nn.Module._wrapped_call_impl
_BUILTINS = {"float": float, "int": int}
_TORCH_BUILTINS = (torch_internals.builtins, torch_internals.functional)
# Instructions that write outside the function, or could tell a stand-in from the real thing.
_REFUSED = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "IMPORT_", "MATCH_")


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr`, without its slow way to a parameter or a child."""
    own = module.__dict__
    if name not in own:
        if name in own["_parameters"]:
            return own["_parameters"][name]
        if name in own["_modules"]:
            return own["_modules"][name]
    return getattr(module, name)


class Trace:
    """A module's formula, or None. It holds no tensor or module, so it keeps none alive."""

    def __init__(
        self,
        module: nn.Module,
        part: Callable[[Any, Any], Any] | None = None,
        follows_super: bool = False,
    ) -> None:
        """A `part` is traced in place of `forward`, on stand-ins for the module and a tensor."""
        self.tape = Tape()
        self.formula: Formula | None = None
        reads: list[_Read] = []
        sandbox = _Sandbox(module, reads, self.tape, follows_super)
        try:
            x = Symbol(self.tape, X)
            result = part(_Object(sandbox, 0, ""), x) if part else sandbox.forward(0, x)
            formula = _formula_of(result)
            used = parts_of(formula)
            if all(step in used for step in self.tape.steps if is_call(step, "layer")):
                self.formula = formula  # no layer is called for its effect alone
        except (Untraceable, Exception):  # anyone's code has run on symbols, and may raise anything
            self.formula = None
        finally:
            sandbox.values.clear()
        self.holds = _checker(reads)


def _formula_of(result: Any) -> Formula:
    """One tensor must have the input's dtype. Each of a tuple's comes with whether it is fp32."""
    if isinstance(result, Symbol) and not result.is_fp32:
        return result.formula
    if type(result) is tuple and all(isinstance(each, Symbol) for each in result):
        return term("tuple", *((each.formula, each.is_fp32) for each in result))
    raise Untraceable


def _checker(reads: Sequence[_Read]) -> Callable[[nn.Module], bool]:
    """A test of whether tracing a module again would give the same.

    It runs at every call, so the reads are written out. Its text has nothing but their numbers.
    """
    names: dict[str, Any] = {}
    lines = ["def holds(v0):", " try:"]
    for at, (source, reader, key, expected, is_fixed) in enumerate(reads, 1):
        names |= {f"r{at}": reader, f"k{at}": key, f"e{at}": expected}
        read = _INLINE.get(reader, "r{at}({v}, k{at})").format(v=f"v{source}", at=at)
        value = f"v{at}" if is_fixed else f"type(v{at})"
        lines += f"  v{at} = {read}", f"  if {value} is not e{at}: return False"
    lines += "  return True", " except (AttributeError, KeyError, ValueError):", "  return False"
    exec(_compiled("\n".join(lines)), names)
    return cast(Callable[[nn.Module], bool], names.pop("holds"))


@cache
def _compiled(text: str) -> CodeType:
    return compile(text, "<trace>", "exec")


class _Sandbox:
    """Runs code on stand-ins. A real value is known by its index in `values`; the module's is 0."""

    def __init__(
        self, module: nn.Module, reads: list[_Read], tape: Tape, follows_super: bool
    ) -> None:
        self.values: list[Any] = [module]
        self.known: dict[tuple[int, _Reader, Any], int] = {}
        self._reads, self._tape, self._follows_super = reads, tape, follows_super

    def forward(self, at: int, *operands: Any) -> Any:
        """Run the `forward` of a module's class."""
        function = self._read(self._read(at, _class), getattr, "forward")
        return self._stand_in(function)(_Object(self, at, ""), *operands)

    def get(self, at: int, name: str) -> Any:
        owner = self.values[at]
        if not isinstance(owner, nn.Module):
            return self._stand_in(self._read(at, getattr, name))
        kind = self.values[self._read(at, _class)]
        if kind.__getattr__ is not nn.Module.__getattr__ or inspect.isdatadescriptor(
            getattr(kind, name, None)
        ):
            raise Untraceable  # reading it would run code, as a parametrisation's is
        return self._stand_in(self._read(at, attribute, name), name if at == 0 else "")

    def call(self, at: int, path: str, *operands: Any) -> Any:
        """Look into an activation. Any other child is a layer, which will be called as it is."""
        child = self.values[at]
        if not isinstance(child, nn.Module):
            raise Untraceable
        is_layer = child._parameters or child._buffers or child._modules
        if not is_layer and self.values[self._read(at, runs_only_forward)]:
            return self.forward(at, *operands)
        if not path:
            raise Untraceable
        return self._tape.apply("layer", path, *operands)

    def _read(self, source: int, reader: _Reader, key: Any = None) -> int:
        if (source, reader, key) not in self.known:
            value = reader(self.values[source], key)
            is_fixed = is_constant(value) or isinstance(
                value, type | FunctionType | BuiltinFunctionType | CodeType | ModuleType
            )
            self._reads.append((source, reader, key, value if is_fixed else type(value), is_fixed))
            self.known[source, reader, key] = len(self.values)
            self.values.append(value)
        return self.known[source, reader, key]

    def _stand_in(self, at: int, path: str = "") -> Any:
        value = self.values[at]
        if is_constant(value):
            return value
        if isinstance(value, Tensor):
            if not path:
                raise Untraceable
            return Symbol(self._tape, term("own", path))
        if is_torchs_own(value):
            return _Function(self._tape.apply, value.__name__)
        if isinstance(value, FunctionType):
            return _Function(self._function(at))
        if isinstance(value, MethodType):
            function = self._stand_in(self._read(at, getattr, "__func__"))
            return _Function(function, self._stand_in(self._read(at, getattr, "__self__")))
        if type(value) is partial:
            function, given = (self._stand_in(self._read(at, getattr, n)) for n in ("func", "args"))
            keywords = {
                name: self._stand_in(self._read(at, _keyword, name)) for name in value.keywords
            }
            self._read(at, _keyword_count)
            return _Function(function, *given, **keywords)
        return _Object(self, at, path)

    def _function(self, at: int) -> Callable[..., Any]:
        """The same code, with globals and a closure that are read through the sandbox."""

        def run(*operands: Any, **keywords: Any) -> Any:
            real, code = self.values[at], self.values[self._read(at, getattr, "__code__")]
            defaults = real.__defaults__ and self._stand_in(self._read(at, getattr, "__defaults__"))
            found = {
                name: self._stand_in(self._read(at, _global, name))
                for name in _globals_of(code)
                if name in real.__globals__
            }
            cells = tuple(
                CellType(self._stand_in(self._read(at, _cell, index)))
                for index in range(len(code.co_freevars))
            )
            builtins: dict[str, Any] = {**_BUILTINS}
            if self._follows_super and "__class__" in code.co_freevars:
                owner = self._read(at, _cell, code.co_freevars.index("__class__"))
                builtins["super"] = partial(self._super, self.values[owner], operands[0])
            twin = FunctionType(code, {**found, "__builtins__": builtins}, None, defaults, cells)
            return twin(*operands, **keywords)

        return run

    def _super(self, owner: type, module: Any) -> Any:
        """Stand in for `super()` in a method of the class `owner`. It has only `forward`."""
        _, at, _ = object.__getattribute__(module, "_place")
        function = self._stand_in(self._read(self._read(at, _class), _inherited_forward, owner))
        return _Parent(_Function(function, module))


class _Parent(Opaque):
    def __init__(self, forward: "_Function") -> None:
        object.__setattr__(self, "forward", forward)


class _Function(Opaque):
    """Stands in for a function, which can be called and nothing else."""

    def __init__(self, function: Any, /, *given: Any, **keywords: Any) -> None:
        object.__setattr__(self, "_call", partial(function, *given, **keywords))

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        return self._call(*operands, **keywords)  # type: ignore[attr-defined]


class _Object(Opaque):
    """Stands in for a module, a config, a Python module or the like."""

    def __init__(self, sandbox: _Sandbox, at: int, path: str) -> None:
        object.__setattr__(self, "_place", (sandbox, at, path))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # `isinstance` asks for it
            return _Object
        sandbox, at, _ = object.__getattribute__(self, "_place")
        try:
            return sandbox.get(at, name)
        except AttributeError:
            raise Untraceable from None

    def __call__(self, *operands: Any) -> Any:
        sandbox, at, path = object.__getattribute__(self, "_place")
        return sandbox.call(at, path, *operands)


@cache
def _globals_of(code: CodeType) -> tuple[str, ...]:
    """The globals that a function names, if it can be trusted to run on stand-ins."""
    names = []
    if code.co_exceptiontable:  # it could catch an error that only a stand-in causes
        raise Untraceable
    for before, each in pairwise(dis.get_instructions(code)):
        is_none = before.opname == "LOAD_CONST" and before.argval is None
        if each.opname.startswith(_REFUSED) or (each.opname == "IS_OP" and not is_none):
            raise Untraceable
        if each.opname == "LOAD_GLOBAL":
            names.append(each.argval)
        elif isinstance(each.argval, CodeType):
            names += _globals_of(each.argval)
    return tuple(dict.fromkeys(names))


def is_torchs_own(value: Any) -> bool:
    """Whether it is a function that formulas know, and not a replacement under its name."""
    if isinstance(value, FunctionType):
        return value.__name__ in FUNCTIONS and value.__globals__ is vars(nn.functional)
    return (
        isinstance(value, BuiltinFunctionType)
        and value.__name__ in FUNCTIONS
        and any(value is getattr(each, value.__name__, None) for each in _TORCH_BUILTINS)
    )


def runs_only_forward(module: nn.Module, _: None = None) -> bool:
    """Whether calling a module does no more than run the `forward` of its class, tuned or not."""
    own = module.__dict__
    is_replaced = "forward" in own and own["forward"] is not own.get(MARK)
    return type(module).__call__ is _CALL and not (
        (is_replaced and not is_class_forward(module, own["forward"]))
        or own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_class_forward(module: nn.Module, forward: Any) -> bool:
    """Whether it is the module's plain method, which accelerate leaves when its hook is removed."""
    return (
        isinstance(forward, MethodType)
        and forward.__self__ is module
        and forward.__func__ is type(module).forward
    )


def _class(value: Any, _: None) -> type:
    return type(value)


def _inherited_forward(kind: type, owner: Any) -> Any:
    return super(owner, kind).forward if issubclass(kind, owner) else None


def _global(function: FunctionType, name: str) -> Any:
    return function.__globals__[name]


def _cell(function: Any, index: int) -> Any:
    return function.__closure__[index].cell_contents


def _keyword(function: partial[Any], name: str) -> Any:
    return function.keywords[name]


def _keyword_count(function: partial[Any], _: None) -> int:
    return len(function.keywords)


_INLINE: dict[_Reader, str] = {_class: "type({v})", _global: "{v}.__globals__[k{at}]"}
