"""A transformers model as it comes, patched, and compiled by Inductor and by us, side by side.

    python -m tools.model_speed --model llama3.2-1b

Weights are random by default, so nothing is fetched but a config. It tunes what each side calls,
and then allows no miss. On a GPU every side replays from a CUDA graph, except that decoding with
a sliding window can be captured only once it is compiled.
"""

import copy
import inspect
import itertools
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any
from unittest import mock

import torch
import transformers
import typer
from torch import Tensor
from transformers import masking_utils

import tuner
from tools.running import run
from tuner.checkpoints.configs import read_config
from tuner.checkpoints.source import Source
from tuner.cli import flags, terminal
from tuner.frontend.graph.backend import BACKEND
from tuner.ops.core.dtypes import DTYPES, parse_dtype
from tuner.ops.core.workload import format_pairs
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device
from tuner.workloads.models.presets import find_preset

_SAMPLE_S = 0.05
_MOST_ERROR = 1.5  # of our sides against fp32, as a multiple of the stock model's
_OURS, _SIDES = ("patched", "fused"), ("stock", "patched", "inductor", "fused")
_COLUMNS = (
    Column("case", "case"),
    *(Column(f"{side} ms", f"{side}_ms", "{:.3f}") for side in _SIDES),
    Column("fused over inductor", "speedup", "{:.2f}x"),
    *(Column(f"{side} error", f"{side}_error", "{:.2g}") for side in ("stock", *_OURS)),
    *(Column(f"{side} first call s", f"{side}_s", "{:.0f}") for side in _SIDES[2:]),
    *(Column(f"{side} MiB", f"{side}_mib", "{:.0f}") for side in ("stock", "fused")),
)


def cache_keyword(model: Any) -> str:
    """Find the name of the model's cache argument, which transformers has changed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@dataclass(frozen=True)
class Step:
    """`run` always takes the same time, but a full window moves on, until `rewind` is called."""

    run: Callable[[], Tensor]
    rewind: Callable[[], None] = lambda: None
    can_capture: bool = True


@dataclass(frozen=True)
class Case:
    """The last `new` tokens of `ids` are one step, after the others have filled a static cache."""

    ids: Tensor
    new: int

    def step(self, model: Any, forward: Callable[..., Any]) -> Step:
        if not model.can_generate():
            return Step(lambda: forward(self.ids).last_hidden_state)
        length = self.ids.shape[1]
        places = torch.arange(length, device=self.ids.device)[None, -self.new :]
        given = {"input_ids": self.ids[:, -self.new :], "logits_to_keep": 1}
        if self.new == length and getattr(model.config, "sliding_window", None):
            name = cache_keyword(model)  # a window's own cache would copy from the host
            return Step(lambda: forward(**given, **{name: transformers.DynamicCache()}).logits)
        if self.new == length:  # a cache is made for each, as `generate` does
            return Step(lambda: forward(**given, use_cache=True).logits)
        cache = transformers.StaticCache(model.config, length)
        given[cache_keyword(model)] = cache
        model(**given | {"input_ids": self.ids[:, : -self.new]})
        counters = [layer.cumulative_length for layer in cache.layers]
        windows = [layer for layer in cache.layers if layer.is_sliding]
        held = [tensor for layer in windows for tensor in (layer.keys, layer.values)]
        first = [tensor.clone() for tensor in held]

        def decode() -> Tensor:
            logits: Tensor = forward(**given, position_ids=places).logits
            torch._foreach_sub_(counters, self.new)  # so that the next call is the same step
            for layer in windows:
                layer.cumulative_length_int -= self.new
            return logits

        def rewind() -> None:
            for tensor, values in zip(held, first, strict=True):
                tensor.copy_(values)

        return Step(decode, rewind, not windows or not isinstance(forward, type(model)))

    def expected(self, exact: Any) -> Tensor:
        return Case(self.ids, self.ids.shape[1]).step(exact, exact).run()


def main(
    model: Annotated[
        str, typer.Option(help="A preset, a config.json or a hub id.")
    ] = "llama3.2-1b",
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Default: 1 and 16.")] = None,
    context: Annotated[int, typer.Option(min=2, help="Keys of a decode step.")] = 1024,
    prompt: Annotated[int, typer.Option(min=2, help="Tokens of the prefill.")] = 2048,
    dtype: str = "bf16",
    pretrained: Annotated[bool, typer.Option(help="Load its real weights.")] = False,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 15,
    sides: Annotated[str, typer.Option(help="Besides the stock model.")] = ",".join(_SIDES[1:]),
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Print a row for each decode step and the prefill. It exits with 1 if the logits differ.

    A model that does not generate is given each --batch as so many tokens, in place of decoding.
    """
    if unknown := {*sides.split(",")} - {*_SIDES}:
        raise ValueError(f"--sides has {', '.join(unknown)}; known: {', '.join(_SIDES)}")
    device = find_device(target)
    stock = built(model, dtype, device.target, max(context, prompt), pretrained)
    cases = cases_of(stock, batch or (1, 16), context, prompt)
    exact = copy.deepcopy(stock).float()
    terminal.log_to_stderr()
    os.environ["TUNER_ON_MISS"] = "error"
    rows: list[Row] = []
    with torch.no_grad(), without_needless_masks():
        expected = {name: case.expected(exact) for name, case in cases.items()}
        del exact
        for name, case in cases.items():
            torch.compiler.reset()
            row: Row = dict.fromkeys(str(column.value) for column in _COLUMNS)
            steps = {}
            for side in dict.fromkeys(("stock", *sides.split(","))):
                steps[side], start = case.step(stock, _forward(stock, side)), time.monotonic()
                with tuner.autotune(trials):
                    steps[side].run()
                row[f"{side}_s"] = time.monotonic() - start
                row[f"{side}_mib"] = _peak_mib(steps[side]) if device.target == "cuda" else None
            rows.append(
                row | {"case": name, "device": str(device)} | race(steps, expected[name], rounds)
            )
            terminal.note(
                format_pairs({k: f"{v:.4g}" for k, v in rows[-1].items() if type(v) is float})
            )
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)
    for side, row in itertools.product({*_OURS} & {*sides.split(",")}, rows):
        if not row[f"{side}_error"] <= _MOST_ERROR * row["stock_error"] + 1e-4:
            terminal.note(f"error: the {side} model is further from fp32's logits than rounding is")
            raise typer.Exit(1)


def built(name: str, dtype: str, target: str, positions: int, pretrained: bool = False) -> Any:
    preset = find_preset(name)
    config = transformers.AutoConfig.for_model(
        **preset[0] if preset else read_config(Source.of(name))
    )
    config.max_position_embeddings = max(positions, config.max_position_embeddings)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    kind = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    if pretrained:
        return kind.from_pretrained(name, dtype=DTYPES[parse_dtype(dtype)].torch).to(target)
    with torch.device(target):
        return kind.from_config(config, dtype=DTYPES[parse_dtype(dtype)].torch).eval()


def cases_of(model: Any, batches: Sequence[int], context: int, prompt: int) -> dict[str, Case]:
    def ids(*shape: int) -> Tensor:
        return torch.randint(model.config.vocab_size, shape, device=model.device)

    cases = {f"decode, batch {size}": Case(ids(size, context), 1) for size in batches}
    if not model.can_generate():
        cases = {f"{size} tokens": Case(ids(1, size), size) for size in batches}
    return cases | {f"prefill, {prompt}": Case(ids(1, prompt), prompt)}


def _forward(model: Any, side: str) -> Any:
    """Every side has the stock model's own weights."""
    if side == "patched":
        model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
        tuner.patch(model)
    backends: dict[str, Any] = {"inductor": "inductor", "fused": BACKEND}
    return (
        torch.compile(model, backend=backends[side], dynamic=False) if side in backends else model
    )


def _peak_mib(step: Step) -> float:
    """The most that a step allocates, beyond the weights and the cache."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step.run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def without_needless_masks() -> AbstractContextManager[object]:
    """Under capture, older transformers mask even a plain prefill, which would slow the peers."""
    original = masking_utils.is_tracing
    return mock.patch.object(
        masking_utils, "is_tracing", lambda tensor=None: tensor is not None and original(tensor)
    )


def race(steps: dict[str, Step], expected: Tensor, rounds: int) -> Row:
    """Time shuffled rounds. An error is the root mean square, relative to that of the logits."""
    if expected.is_cuda:
        steps = {side: _replayed(own) if own.can_capture else own for side, own in steps.items()}
    row: Row = {}
    for side, step in steps.items():
        step.rewind()
        row[f"{side}_error"] = float((step.run() - expected).norm() / expected.norm())
    samples: dict[str, list[float]] = {side: [] for side in steps}
    shuffle = random.Random(0).sample
    for _ in range(rounds):
        for side in shuffle(list(steps), len(steps)):
            samples[side].append(_sample_ms(steps[side], expected.is_cuda))
    times = {side: statistics.median(own) for side, own in samples.items()}
    row |= {f"{side}_ms": own for side, own in times.items()}
    is_raced = {"inductor", "fused"} <= times.keys()
    return row | {"speedup": times["inductor"] / times["fused"] if is_raced else None}


def _sample_ms(step: Step, on_gpu: bool) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_S:
        for _ in range(8 if on_gpu else 1):
            step.run()
            calls += 1
        if on_gpu:
            torch.cuda.synchronize()
    return elapsed * 1e3 / calls


def _replayed(step: Step) -> Step:
    for _ in range(2):
        step.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step.run()

    def replay(step: Step = step) -> Tensor:  # the step holds the tensors that the graph reads
        graph.replay()
        return logits

    return Step(replay, step.rewind)


if __name__ == "__main__":
    run(main)
