"""A transformers model as it comes, patched and compiled, timed side by side.

    python -m tools.model_speed --model llama3.2-1b

Weights are random, so nothing is fetched but a config. It tunes what the patched model calls, and
then allows no miss. On a GPU every side replays from a CUDA graph.
"""

import copy
import inspect
import os
import random
import statistics
import time
from collections.abc import Callable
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
from tuner.cli import flags, terminal
from tuner.ops.core.dtypes import DTYPES, parse_dtype
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device
from tuner.workloads.models.configs import read_config
from tuner.workloads.models.presets import find_preset

Step = Callable[[], Tensor]

_SAMPLE_S = 0.05
_MOST_ERROR = 1.5  # of the patched model against fp32, as a multiple of the stock model's
_COLUMNS = (
    Column("case", "case"),
    *(Column(f"{side} ms", f"{side}_ms", "{:.3f}") for side in ("stock", "patched", "compiled")),
    Column("patched speed-up", "speedup", "{:.2f}x"),
    Column("compiled speed-up", "compiled_speedup", "{:.2f}x"),
    *(Column(f"{side} error", f"{side}_error", "{:.2g}") for side in ("stock", "patched")),
)


def cache_keyword(model: Any) -> str:
    """Find the name of the model's cache argument, which transformers has changed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@dataclass(frozen=True)
class Case:
    """The last `new` tokens of `ids` are one step, after the others have filled a static cache."""

    ids: Tensor
    new: int

    def step(self, model: Any, forward: Callable[..., Any]) -> Step:
        length = self.ids.shape[1]
        places = torch.arange(length, device=self.ids.device)[None, -self.new :]
        given = {"input_ids": self.ids[:, -self.new :], "logits_to_keep": 1}
        if self.new == length:  # a cache is made for each, as `generate` does
            return lambda: forward(**given, use_cache=True).logits
        cache = transformers.StaticCache(model.config, length)
        given[cache_keyword(model)] = cache
        model(**given | {"input_ids": self.ids[:, : -self.new]})
        counters = [layer.cumulative_length for layer in cache.layers]

        def decode() -> Tensor:
            logits: Tensor = forward(**given, position_ids=places).logits
            torch._foreach_sub_(counters, self.new)  # so that the next call is the same step
            return logits

        return decode


def main(
    model: Annotated[
        str, typer.Option(help="A preset, a config.json or a hub id.")
    ] = "llama3.2-1b",
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Default: 1 and 16.")] = None,
    context: Annotated[int, typer.Option(min=2, help="Keys of a decode step.")] = 1024,
    prompt: Annotated[int, typer.Option(min=2, help="Tokens of the prefill.")] = 2048,
    dtype: str = "bf16",
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 15,
    compiled: Annotated[bool, typer.Option(help="Time torch.compile too.")] = True,
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Print a row for each decode step and the prefill. It exits with 1 if the logits differ."""
    device, preset = find_device(target), find_preset(model)
    config = transformers.AutoConfig.for_model(**preset[0] if preset else read_config(model))
    config.max_position_embeddings = max(context, prompt, config.max_position_embeddings)
    torch.manual_seed(0)
    with torch.device(device.target):
        stock = transformers.AutoModelForCausalLM.from_config(
            config, dtype=DTYPES[parse_dtype(dtype)].torch
        ).eval()
        cases = {
            f"decode, batch {size}": Case(torch.randint(config.vocab_size, (size, context)), 1)
            for size in batch or (1, 16)
        }
        cases[f"prefill, {prompt}"] = Case(torch.randint(config.vocab_size, (1, prompt)), prompt)
    patched, exact = copy.deepcopy(stock), copy.deepcopy(stock).float()
    terminal.log_to_stderr()
    terminal.note(str(tuner.patch(patched)))
    os.environ["TUNER_ON_MISS"] = "error"
    rows: list[Row] = []
    with torch.no_grad(), _without_needless_masks():
        for name, case in cases.items():
            steps = {"stock": case.step(stock, stock), "patched": case.step(stock, patched)}
            with tuner.autotune(trials):
                steps["patched"]()
            if compiled:
                steps["compiled"] = case.step(stock, torch.compile(stock, dynamic=False))
            expected = exact(case.ids, logits_to_keep=1).logits
            rows.append({"case": name, "device": str(device)} | _race(steps, expected, rounds))
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)
    if not all(row["patched_error"] <= _MOST_ERROR * row["stock_error"] + 1e-4 for row in rows):
        terminal.note("error: the patched model's logits are further from fp32's than rounding is")
        raise typer.Exit(1)


def _without_needless_masks() -> AbstractContextManager[object]:
    """Under capture, older transformers mask even a plain prefill, which would slow the peers."""
    original = masking_utils.is_tracing
    return mock.patch.object(
        masking_utils, "is_tracing", lambda tensor=None: tensor is not None and original(tensor)
    )


def _race(steps: dict[str, Step], expected: Tensor, rounds: int) -> Row:
    """Time shuffled rounds. An error is the root mean square, relative to that of the logits."""
    steps = {side: _replayed(step) if expected.is_cuda else step for side, step in steps.items()}
    row: Row = {
        f"{side}_error": float((step() - expected).norm() / expected.norm())
        for side, step in steps.items()
    }
    samples: dict[str, list[float]] = {side: [] for side in steps}
    shuffle = random.Random(0).sample
    for _ in range(rounds):
        for side in shuffle(list(steps), len(steps)):
            samples[side].append(_sample_ms(steps[side], expected.is_cuda))
    times = {side: statistics.median(own) for side, own in samples.items()}
    return row | {
        **{f"{side}_ms": times.get(side) for side in ("stock", "patched", "compiled")},
        "speedup": times["stock"] / times["patched"],
        "compiled_speedup": times["stock"] / times["compiled"] if "compiled" in times else None,
    }


def _sample_ms(step: Step, on_gpu: bool) -> float:
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_S:
        for _ in range(8 if on_gpu else 1):
            step()
            calls += 1
        if on_gpu:
            torch.cuda.synchronize()
    return elapsed * 1e3 / calls


def _replayed(step: Step) -> Step:
    for _ in range(2):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(step: Step = step) -> Tensor:  # the step holds the tensors that the graph reads
        graph.replay()
        return logits

    return replay


if __name__ == "__main__":
    run(main)
