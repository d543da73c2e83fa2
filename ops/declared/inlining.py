"""Write stages out at the places that read them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tuner.ops.declared.graph import Stage
from tuner.ops.declared.nodes import Node, loads, rewritten, walk

_MOST_NODES = 400  # that a stage may add to its readers; a chain of stencils would grow without end


def inlined(
    stages: Sequence[Stage], results: set[str], is_wanted: Callable[[Stage], bool]
) -> list[Stage]:
    """What is left to store: the results, and the stages that are not wanted inline or too big."""
    written_out: dict[str, Stage] = {}
    uses, kept = loads(*(stage.body for stage in stages)), []

    def expand(old: Node, new: Node) -> Node:
        is_inline = old.op == "load" and old.tag in written_out
        return written_out[old.tag].at(new.args) if is_inline else new

    for given in stages:
        stage = replace(given, body=rewritten(given.body, expand))
        copies = sum(load.tag == stage.name for load in uses) - 1
        is_small = copies * len(walk(stage.body)) <= _MOST_NODES
        if stage.name not in results and is_small and is_wanted(stage):
            written_out[stage.name] = stage
        else:
            kept.append(stage)
    return kept


def reductions_and_results(stages: Sequence[Stage], results: set[str]) -> list[Stage]:
    """The stages, with every map inlined that can be."""
    return inlined(stages, results, lambda stage: not stage.reduced)
