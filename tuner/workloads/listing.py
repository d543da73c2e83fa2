"""Gather the workloads of all the sources that a command names."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tuner.checkpoints.source import is_gguf
from tuner.ops import OPERATORS, Workload
from tuner.workloads import flags, tables
from tuner.workloads.entries import Entry, Request
from tuner.workloads.models import gguf as gguf_model, model as models

MOST_WORKLOADS = 50_000


def list_workloads(
    request: Request,
    shapes: Sequence[str] = (),
    square: bool = False,
    model_names: Sequence[str] = (),
    files: Sequence[str] = (),
) -> list[Workload]:
    """List each workload once, in the sources' order."""
    check_model_flags(model_names, request.layers, request.tp, request.via)
    sources = [model_entries(request, name) for name in model_names]
    sources += [with_options(request, tables.entries(request, path)) for path in files]
    if shapes or square or not sources:
        if not request.ops and not square:
            raise ValueError(
                f"name an operator with -op, or give --model or --workloads;"
                f" known: {', '.join(OPERATORS)}"
            )
        sources.append(flags.entries(request, shapes, square))
    entries = list(itertools.islice(itertools.chain(*sources), MOST_WORKLOADS + 1))
    if len(entries) > MOST_WORKLOADS:
        raise ValueError(
            f"that makes over {MOST_WORKLOADS:,} workloads, the most for one search; split it"
        )
    if not entries:
        cause = "-op or --layers leaves no workload; --dry-run without them lists what there is"
        raise ValueError("; ".join(request.refusals) or cause)
    taken = {name for entry in entries for name in entry.options}
    for name in request.options.keys() - taken:
        raise ValueError(f"none of these operators has an option {name!r}; see `tuner ops`")
    return list(dict.fromkeys(entry.workload(request.target) for entry in entries))


def check_model_flags(
    names: Sequence[str], layers: Sequence[str] | None, tp: int, via: Sequence[str] | None
) -> None:
    """Refuse the flags that these models, or the lack of any, would leave without effect."""
    if (layers or tp > 1) and not names:
        raise ValueError("--layers and --tp are for --model")
    if via and (not names or any(map(is_gguf, names))):
        raise ValueError("--via needs a --model, and one that is not a GGUF file")


def model_entries(request: Request, name: str) -> Iterator[Entry]:
    source = gguf_model.entries if is_gguf(name) else models.entries
    return with_options(request, source(request, name))


def with_options(request: Request, entries: Iterator[Entry]) -> Iterator[Entry]:
    """Give each entry those of the --option values that its operator has."""
    for entry in entries:
        given = {name: value for name, value in request.options.items() if name in entry.op.options}
        yield replace(entry, options={**entry.options, **given}) if given else entry
