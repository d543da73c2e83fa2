"""Read a PrimFunc into a graph. Each store, with the loops around it, becomes a stage."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from tvm import tirx
from tvm.sym import Analyzer

from tuner.ops.core.dtypes import find_dtype
from tuner.ops.declared.expressions import Expressions, Guards
from tuner.ops.declared.graph import STORED, Check, Graph, Parameter, Stage, kind_of, needed
from tuner.ops.declared.nodes import (
    ONE,
    TRUE,
    ZERO,
    Node,
    axes_of,
    axis,
    call,
    every,
    identity,
    rewritten,
    substituted,
)  # fmt: skip
from tuner.ops.declared.sizes import solved
from tuner.ops.declared.stores import (
    Access,
    Buffer,
    Loops,
    inverted,
    is_identity,
    order_checks,
    reduced_term,
)


def read(function: tirx.PrimFunc, sizes: Mapping[str, tirx.Var], dtype: str) -> Graph:
    """Raise `ValueError`, naming the buffer, for what cannot be taken."""
    return _Reader(sizes, dtype).read(function)


def _stride(name: str, at: int, stride: Any) -> Node:
    if isinstance(stride, tirx.Var):
        return Node("size", (), f"{name}.stride{at}", "int")
    if getattr(stride, "value", None) != 1:
        raise ValueError(f"{name} has the stride {stride}; each must be a variable, or 1")
    return ONE


class _Reader:
    def __init__(self, sizes: Mapping[str, tirx.Var], dtype: str) -> None:
        self._sizes, self._expressions = list(sizes), Expressions(dtype, self._load)
        self._values = self._expressions.values
        self._values |= {var: Node("size", (), name, "int") for name, var in sizes.items()}
        self._buffers: dict[Any, Buffer] = {}
        self._stages: list[Stage] = []
        self._checks: list[Check] = []
        self._names: set[str] = set()
        self._loops: Loops = ()
        self._loop_count = 0
        self._written: Buffer | None = None  # by the latest store

    def read(self, function: tirx.PrimFunc) -> Graph:
        given = [self._parameter(var) for var in function.params]
        if not isinstance(function.body, tirx.Evaluate):  # as `te` makes one with no result
            self._statement(function.body, ())
        results = []
        for buffer in self._buffers.values():
            own = buffer.parameter
            if buffer.latest:
                self._checks += order_checks(buffer)
                places = dict(zip(buffer.loops, axes_of(own.shape), strict=False))
                assumed = tuple(substituted(guard, places) for guard in buffer.guards)
                self._checks.append(
                    Check(buffer.written, assumed, f"{own.name} is not wholly written")
                )
                if buffer.is_parameter:
                    self._stages.append(Stage(own.name, own.shape, buffer.latest.load()))
                    results.append(own)
        for own in (own for own in given if own and own not in results and own.strides):
            if own.strides[-1] is not ONE or ONE in own.strides[:-1]:
                raise ValueError(f"the strides of {own.name} must be variables, and then 1")
        if not results:
            raise ValueError("it writes no result; list the results among its parameters")
        inputs = tuple(own for own in given if own and own not in results)
        if not any(own.shape for own in inputs):
            raise ValueError("it takes no tensor")
        sizes = solved(self._sizes, inputs, results)
        stages = needed(self._stages, (result.name for result in results))
        checks = (check for check in dict.fromkeys(self._checks) if check.holds is not TRUE)
        return Graph(inputs, tuple(results), stages, sizes, tuple(checks))

    def _parameter(self, var: Any) -> Parameter | None:
        if var in self._values:  # a size, which the tensors give
            return None
        if type(var.ty).__name__ == "BufferType":
            return self._buffer(var, is_parameter=True)
        kind = re.match(r"b?(float|int)", str(getattr(var.ty, "dtype", "")))
        if not kind:
            raise ValueError(f"{var.name} must be a tensor, a float or an integer")
        name = self._unique(var.name)
        self._values[var] = Node("scalar", (), name, kind[1])
        return Parameter(name, "fp32" if kind[1] == "float" else "int64")

    def _buffer(self, var: Any, guards: Guards = (), is_parameter: bool = False) -> Parameter:
        name, dtype = self._unique(var.name), find_dtype(var.dtype)
        if is_parameter and dtype not in STORED:
            raise ValueError(f"{name} has dtype {var.dtype}; it must be one of {', '.join(STORED)}")
        strides = tuple(
            _stride(name, *each) for each in enumerate(var.strides if is_parameter else ())
        )
        shape = tuple(self._extent(extent, f"the shape of {name}") for extent in var.shape)
        shape = (*(loop.args[0] for loop in self._loops), *shape)
        own = Parameter(name, dtype or str(var.dtype), shape or (ONE,), not shape, strides)
        self._buffers[var] = Buffer(own, is_parameter, self._loops, guards)
        return own

    def _unique(self, given: str) -> str:
        """A name that Python and torch's schemas take, and that nothing else here has."""
        name = re.sub(r"\W|^(?=\d|$)", "_", given, flags=re.ASCII)
        while name in self._names or keyword.iskeyword(name) or name in ("self", "declaration"):
            name += "_"
        self._names.add(name)
        return name

    def _extent(self, expr: Any, what: str) -> Node:
        try:
            extent = self._expressions.read(Analyzer().simplify(expr))
        except ValueError as error:
            raise ValueError(f"{what} has an unbound size: {error}") from None
        if not extent.is_size:
            raise ValueError(f"{what} must follow from the sizes alone; mask with a condition")
        return extent

    def _statement(self, node: Any, guards: Guards) -> None:
        kind, read = type(node).__name__, self._expressions.read
        if kind == "SeqStmt":
            for each in node.seq:
                self._statement(each, guards)
        elif kind == "For" and node.step is None:
            outer, self._loop_count = self._loops, self._loop_count + 1
            extent = self._extent(node.extent, f"the range of {node.loop_var.name}")
            index = axis(f"r{self._loop_count}", extent)
            self._values[node.loop_var] = call("add", index, read(node.min, guards))
            self._loops += (index,) * (index is not ZERO)
            self._statement(node.body, guards)
            self._loops = outer
        elif kind == "SBlockRealize" and not node.block.match_buffers:
            self._block(node, guards)
        elif kind == "IfThenElse":
            test = read(node.condition, guards)
            self._statement(node.then_case, (*guards, test))
            if node.else_case is not None:
                self._statement(node.else_case, (*guards, call("not", test)))
        elif kind == "Bind":
            self._values[node.var] = read(node.value, guards)
        elif kind == "AllocBuffer":
            self._buffer(node.buffer, guards)
        elif kind == "BufferStore":
            self._store(node, guards)
        else:
            raise ValueError(f"this use of TensorIR's {kind} is not supported")

    def _block(self, node: Any, guards: Guards) -> None:
        block, read, reduced = node.block, self._expressions.read, set[Node]()
        for own, value in zip(block.iter_vars, node.iter_values, strict=True):
            self._values[own.var] = read(value, guards)
            if own.iter_type == tirx.IterVar.CommReduce:
                reduced |= self._values[own.var].axes
        for var in block.alloc_buffers:
            self._buffer(var, guards)
        if (test := read(node.predicate, guards)) is not TRUE:
            guards += (test,)
        if block.init is not None:
            loops, self._loops = self._loops, tuple(i for i in self._loops if i not in reduced)
            self._statement(block.init, tuple(g for g in guards if not g.axes & reduced))
            self._loops = loops
        self._statement(block.body, guards)

    def _load(self, var: Any, indices: list[Node], guards: Guards) -> Node:
        """An index that comes from data is clamped. So is one that a condition guards."""
        buffer = self._buffers[var]
        own, safe, indices = buffer.parameter, [], [*buffer.loops, *indices]
        if buffer.latest is None and not buffer.is_parameter:
            raise ValueError(f"{own.name} is read before it is written")
        buffer.is_read_first |= buffer.latest is None
        buffer.accesses.append(Access(len(self._stages), self._loops, tuple(indices)))
        self._check_bounds(own, indices, guards, "read")
        for index, extent in zip(indices or [ZERO], own.shape, strict=True):
            safe.append(call("clamp", index, extent) if guards or index.reads_data else index)
        if not buffer.latest:
            return Node("load", tuple(safe), own.name, kind_of(own.dtype))
        value = Node("load", tuple(safe), buffer.latest.name, buffer.latest.body.kind)
        is_result = buffer.is_parameter and buffer is not self._written
        is_rounded = is_result and own.dtype in ("fp16", "bf16", "fp8")
        return Node("round", (value,), own.dtype, "float") if is_rounded else value

    def _check_bounds(self, own: Parameter, indices: list[Node], guards: Guards, verb: str) -> None:
        for at, (index, extent) in enumerate(zip(indices, own.shape, strict=False)):
            if index.reads_data:  # it is clamped, for which there must be an element
                runs = tuple(call("lt", ZERO, loop.args[0]) for loop in self._loops)
                fault = f"{own.name} is {verb}, but its dimension {at} is empty"
                self._checks.append(Check(call("lt", ZERO, extent), guards + runs, fault))
            elif call("clamp", index, extent) is not index:
                fault = f"{own.name} is {verb} out of bounds, in dimension {at}"
                ends = call("le", ZERO, index), call("lt", index, extent)
                self._checks += [Check(end, guards, fault) for end in ends]

    def _store(self, node: Any, guards: Guards) -> None:
        buffer, read = self._buffers[node.buffer], self._expressions.read
        own, before, self._written = buffer.parameter, buffer.latest, buffer
        indices = [*buffer.loops, *(read(index, guards) for index in node.indices)]
        try:
            value = read(node.value, guards)
        except ValueError as error:
            raise ValueError(f"in {own.name}, {error}") from None
        if buffer.is_read_first:
            raise ValueError(f"{own.name} is read and then written; write to a result of its own")
        self._check_bounds(own, indices, guards, "written")
        renamed, region = inverted(own, indices or [ZERO])

        def moved(expression: Node) -> Node:
            """Outside the region, the loops' indices are out of their ranges."""
            at_element = substituted(expression, renamed)
            return at_element if region is TRUE else rewritten(at_element, self._clamped)

        inside = call("and_", region, moved(every(guards)))
        access = Access(len(self._stages), self._loops, tuple(indices), inside)
        if reduced := tuple(index for index in self._loops if index not in renamed):
            term = reduced_term(buffer, access, value, guards)
            term = call("select", inside, moved(term), identity(value.op, value.kind))
            body = self._stage(own, Node("reduce", (term, *reduced), value.op, value.kind)).load()
            if before and not is_identity(before.body, value.op, own.dtype):
                body = call(value.op, before.load(), body)
        else:
            body = moved(value)
            body = call("select", inside, body, before.load()) if before else body
            buffer.written = call("or_", buffer.written, inside)
        buffer.accesses.append(access)
        buffer.latest = self._stage(own, body)

    def _clamped(self, old: Node, new: Node) -> Node:
        if old.op != "load":
            return new
        name = old.tag.partition(".")[0]
        (shape,) = (b.parameter.shape for b in self._buffers.values() if b.parameter.name == name)
        indices = (call("clamp", *pair) for pair in zip(new.args, shape, strict=True))
        return Node("load", tuple(indices), old.tag, old.kind)

    def _stage(self, own: Parameter, body: Node) -> Stage:
        self._stages.append(Stage(f"{own.name}.{len(self._stages)}", own.shape, body))
        return self._stages[-1]
