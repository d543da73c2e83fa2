"""A `forward` that is set on one module, and runs a kernel for as long as that is proven right.

The module keeps its class, since other libraries choose layers by their exact type or its name.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from tuner.patching.conditions import Live
from tuner.patching.tracing import MARK, Trace, is_class_forward

Facts = tuple[Any, ...]

_ADDED = (MARK, "__reduce_ex__", "_replicate_for_data_parallel", "__prepare_scriptable__")


class TunedForward(Live):
    """`now` is what the kernel must know about the module as it is, or None if it must not run."""

    kind: ClassVar[str]
    refusal: ClassVar[str]  # why a module of this kind may have no facts

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # a cycle would keep a deleted model's weights
        self._proof: tuple[Trace, Facts | None] | None = None

    @staticmethod
    def resembles(module: nn.Module) -> bool:
        """Whether the module looks like this kind, and so is worth tracing."""
        raise NotImplementedError

    @staticmethod
    def traced(module: nn.Module) -> Trace:
        return Trace(module)

    @staticmethod
    def facts_of(trace: Trace) -> Facts | None:
        """What `run` must know, or None if the formula is not the kernel's."""
        raise NotImplementedError

    @staticmethod
    def run(module: nn.Module, x: Any, facts: Facts) -> Any:
        """The module's result, or None if its own code must handle these tensors."""
        raise NotImplementedError

    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("this forward is of a patched module that has been deleted")
        return module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        module = self.module() if module is None else module
        if len(args) == 1 and not kwargs:
            facts = self.now
            if facts is not None:
                result = self.run(module, args[0], facts)
                if result is not None:
                    return result
        return type(module).forward(module, *args, **kwargs)

    def __next__(self) -> Facts | None:
        module = self._module()
        if module is None or module.__dict__.get(MARK) is not self:
            return None
        facts: Facts | None = self.now_for(module)
        return facts

    def suits(self, module: nn.Module) -> bool:
        """Whether the module, as it is now, would reach its kernel."""
        return takes_one_tensor(module) and bool(self.now_for(module))

    def now_for(self, module: nn.Module) -> Facts | None:
        """Trace the module, unless all that its last trace read is still the same."""
        if (proof := self._proof) is not None and proof[0].holds(module):
            return proof[1]
        trace = self.traced(module)
        facts = None if trace.formula is None else self.facts_of(trace)
        self._proof = trace, facts
        return facts

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(_class_forward(self._module()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)

    def install(self) -> None:
        """Become the module's `forward`, or the one that accelerate's hook calls."""
        module: Any = self._module()
        vars(module).update(self._additions(), **{free_slot(module) or "forward": self})

    def remove(self) -> None:
        """Leave the module. A wrapper that still holds this object gets the module's own code."""
        module = self._module()
        own = vars(module)
        for name, value in list(own.items()):
            if name in _ADDED or (value is self and name == "forward"):
                del own[name]
            elif value is self:
                own[name] = _class_forward(module)

    def _additions(self) -> dict[str, Any]:
        """A shallow copy shares the attributes, so each way to make one must rebind `forward`."""
        methods = self.reduce_module, self.replicate_module, self.scriptable_module
        return dict(zip(_ADDED, (self, *methods), strict=True))

    def reduce_module(self, protocol: int) -> Any:
        kind: Any = type(module := self._module())
        make, arguments, *rest = kind.__reduce_ex__(module, protocol)
        return _unfilled, (make, arguments), *rest

    def replicate_module(self) -> nn.Module:
        module: Any = self._module()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        _rebind(replica)
        return replica

    def scriptable_module(self) -> nn.Module | None:
        """TorchScript compiles the source of `forward`, so it must find the module's own."""
        self.remove()
        return self._module()


def takes_one_tensor(module: nn.Module) -> bool:
    return len(inspect.signature(type(module).forward).parameters) == 2  # with `self`


def tuned_forward_of(module: nn.Module) -> TunedForward | None:
    return vars(module).get(MARK)


def free_slot(module: nn.Module) -> str | None:
    """The attribute through which the module's class `forward` is called, unless it is hidden."""
    own = vars(module)
    if "forward" not in own or is_class_forward(module, own["forward"]):
        return "forward"
    if "_hf_hook" in own and is_class_forward(module, own.get("_old_forward")):
        return "_old_forward"
    return None


def _class_forward(module: Any) -> Callable[..., Any]:
    return MethodType(type(module).forward, module)


def _unfilled(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    """The start of a copy, which rebinds its `forward` once it has been given its attributes."""
    module = make(*arguments)
    vars(module)["__setstate__"] = partial(_fill, module)
    return module


def _fill(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    _rebind(module)


def _rebind(module: nn.Module) -> None:
    old, own = tuned_forward_of(module), vars(module)
    if old is not None and old._module() is not module:
        new = type(old)(module)
        own.update({name: new for name, value in own.items() if value is old}, **new._additions())
