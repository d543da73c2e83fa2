"""Which of a database's workloads a listing shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tuner.ops import OPERATORS, Operator, get_operator
from tuner.ops.core.dtypes import parse_dtype
from tuner.ops.core.parsing import parse_pairs, parse_shape, parse_size, split_list
from tuner.ops.core.workload import OptionValue
from tuner.ops.weights.ggml.formats import find_format
from tuner.ops.weights.lowbit.format import find_codes
from tuner.ops.weights.sparse.patterns import parse_sparsity
from tuner.schedules.device import parse_target
from tuner.search_db.records import Json
from tuner.stored import is_named


@dataclass(frozen=True)
class Filter:
    """Each part that is empty matches everything."""

    ops: frozenset[str] = frozenset()
    dtypes: frozenset[str] = frozenset()
    target: str | None = None
    device: str = ""  # a part of its name, or all that listings print, in any case
    # By operator: the sizes (all or some) of which one set must match, and the options.
    shapes: dict[str, list[dict[str, int]]] = field(default_factory=dict)
    options: dict[str, dict[str, OptionValue]] = field(default_factory=dict)
    sparsities: frozenset[str] = frozenset()

    @classmethod
    def parse(
        cls,
        ops: Sequence[str] | None = None,
        shapes: Sequence[str] | None = None,
        dtypes: Sequence[str] | None = None,
        options: Sequence[str] | None = None,
        target: str | None = None,
        device: str | None = None,
        sparsities: Sequence[str] | None = None,
    ) -> Filter:
        """Parse flags as typed. Shapes and options select the operators that they suit."""
        named = [get_operator(name) for name in split_list(ops or (), "-op")]
        by_shape, by_option, errors = {}, {}, []
        for op in named or OPERATORS.values():
            try:
                sizes = [_some_sizes(op, text) for text in shapes or ()]
                by_option[op.name] = op.parse_options(parse_pairs(options or (), "option"))
                by_shape[op.name] = sizes
            except ValueError as error:
                errors.append(error)
        if not by_shape:
            raise errors[0]
        return cls(
            frozenset(by_shape if named or shapes or options else ()),
            frozenset(map(_dtype_or_format, split_list(dtypes or (), "--dtype"))),
            None if target is None else parse_target(target),
            (device or "").strip().lower(),
            by_shape,
            by_option,
            frozenset(map(parse_sparsity, split_list(sparsities or (), "--sparsity"))),
        )

    @property
    def with_dense(self) -> Filter:
        """It also matches the dense workloads that a listing compares these with."""
        return replace(self, sparsities=frozenset(), options={})

    def matches(self, device: Json, workload: Json) -> bool:
        op, shape, options = workload["op"], workload["shape"], workload["options"]
        shapes = self.shapes.get(op)
        return (
            (not self.ops or op in self.ops)
            and (not self.dtypes or not self.dtypes.isdisjoint(_types(workload)))
            and (not self.sparsities or workload["sparsity"] in self.sparsities)
            and self.target in (None, device["target"])
            and is_named(device, self.device)
            and (not shapes or any(sizes.items() <= shape.items() for sizes in shapes))
            and all(
                (OPERATORS[op].option_defaults(workload["dtype"]) | options).get(name) == value
                for name, value in self.options.get(op, {}).items()
            )
        )


def _dtype_or_format(spelling: str) -> str:
    return find_format(spelling) or find_codes(spelling) or parse_dtype(spelling)


def _types(workload: Json) -> tuple[object, object]:
    return workload["dtype"], workload["options"].get("w_dtype")


def _some_sizes(op: Operator, text: str) -> dict[str, int]:
    if "=" not in text:
        return parse_shape(text, op.size_names)
    pairs = parse_pairs([text], "size")
    for name in pairs.keys() - set(op.size_names):
        raise ValueError(f"{op.name} has no size {name!r}; its sizes: {', '.join(op.size_names)}")
    return {name: parse_size(name, size, text) for name, size in pairs.items()}
