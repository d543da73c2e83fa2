"""A compiled model in bf16, beside itself with quantised or sparse weights.

    python -m tools.quantized_speed int4 fp8 fp8/2:4 fp8/6:8 --model qwen2.5-7b --prompt 4096

Its weights are random, and are pruned to a pattern. It tunes what each side calls, and then
allows no miss. Layers are timed both joined and apart, and `joined` counts the joins that won. On
a GPU every side replays from a CUDA graph.
"""

import copy
import os
from typing import Annotated, Any

import torch
import typer

import tuner
from tools.model_speed import built, cases_of, race, without_needless_masks
from tools.running import run
from tuner.cli import flags, terminal
from tuner.frontend.graph.backend import BACKEND
from tuner.ops import get_operator
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device

_FLOATS = "bf16"
_COLUMNS = (
    Column("case", "case"),
    Column("weights", "weights"),
    Column("ms", "ms", "{:.3f}"),
    Column("over bf16", "speedup", "{:.2f}x"),
    Column("over dense", "sparse_speedup", "{:.2f}x"),
    Column("joined", "joined"),
    Column("error", "error", "{:.2g}"),
)


def _converted(model: Any, side: str) -> Any:
    """What is not converted stays shared."""
    quantize, _, sparsity = side.partition("/")
    model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    given: dict[str, Any] = {"sparsity": sparsity, "prune": True} if sparsity else {}
    tuner.patch(model, quantize=None if quantize == _FLOATS else quantize, **given)
    return model


def _joined() -> int:
    """Count the last graph's calls that multiply by several weights."""
    return sum(
        count
        for (_, workload), count in tuner.fusions()[-1].calls.items()
        if {"wk", "w1"} & {own.name for own in get_operator(workload.op).inputs(workload)}
    )


def main(
    weights: Annotated[list[str], typer.Argument(help="A type, and perhaps /PATTERN after it.")],
    model: Annotated[str, typer.Option(help="A preset, a config.json or a hub id.")] = "qwen2.5-7b",
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Default: 1.")] = None,
    context: Annotated[int, typer.Option(min=2, help="Keys of a decode step.")] = 1024,
    prompt: Annotated[int, typer.Option(min=2, help="Tokens of the prefill.")] = 4096,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Print a row for each step and kind of weights. An error is against bf16's logits."""
    device = find_device(target)
    stock = built(model, _FLOATS, device.target, max(context, prompt))
    models = {side: _converted(stock, side) for side in dict.fromkeys((_FLOATS, *weights))}
    terminal.log_to_stderr()
    os.environ["TUNER_ON_MISS"] = "error"
    torch.compiler.config.recompile_limit = len(models)
    rows: list[Row] = []
    with torch.no_grad(), without_needless_masks():
        for name, case in cases_of(stock, batch or [1], context, prompt).items():
            torch.compiler.reset()
            steps, joined = {}, {}
            for side, own in models.items():  # the stock model fills each cache
                steps[side] = case.step(stock, torch.compile(own, backend=BACKEND, dynamic=False))
                with tuner.autotune(trials):
                    steps[side].run()
                joined[side] = _joined()
            times = race(steps, case.step(stock, stock).run(), rounds)
            for side in models:
                ms, dense = times[f"{side}_ms"], times.get(f"{side.partition('/')[0]}_ms")
                row = {"case": name, "weights": side, "ms": ms, "error": times[f"{side}_error"]}
                over_dense = dense / ms if dense and "/" in side else None
                speedups = {"speedup": times[f"{_FLOATS}_ms"] / ms, "sparse_speedup": over_dense}
                rows.append(row | speedups | {"joined": joined[side], "device": str(device)})
    formats.write(Listing(list(rows[0]), _COLUMNS), rows, format)


if __name__ == "__main__":
    run(main)
