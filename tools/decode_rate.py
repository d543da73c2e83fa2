"""A compiled model's decoding at batch 1, beside the time in which memory gives what it reads.

    python -m tools.decode_rate Qwen/Qwen3-30B-A3B

Its weights are random. There is no second copy to compare with, so it may fill the device.
"""

import os
from typing import Annotated, Any

import torch
import typer

import tuner
from tools.model_speed import built, cases_of, race, without_needless_masks
from tools.running import run
from tuner.cli import flags, terminal
from tuner.frontend.graph.backend import BACKEND
from tuner.reports.roofline import peaks_of
from tuner.reports.tables import formats
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.schedules.device import find_device

_COLUMNS = (
    Column("ms", "ms", "{:.3f}"),
    Column("active GB", "gigabytes", "{:.3f}"),
    Column("TB/s", "terabytes", "{:.3f}"),
    Column("of the peak", "share", "{:.0%}"),
)


def active_bytes(model: Any) -> float:
    """Of its weights: the chosen experts, and no table that it only looks rows up in."""
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return float(sum(
        w.nbytes * (model.config.num_experts_per_tok / len(w) if ".experts." in name else 1)
        for name, w in model.named_parameters()
        if w is head or w is not table
    ))  # fmt: skip


def main(
    model: Annotated[str, typer.Argument(help="A preset, a config.json or a hub id.")],
    context: Annotated[int, typer.Option(min=2, help="Keys of the step.")] = 1024,
    trials: Annotated[int | None, typer.Option(min=1, help="As in tuner search.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    target: flags.Target = None,
    format: flags.Format = "table",
) -> None:
    """Print the step's time, and the rate at which it reads its weights in bf16."""
    device = find_device(target)
    stock = built(model, "bf16", device.target, context)
    case, *_ = cases_of(stock, [1], context, context).values()
    terminal.log_to_stderr()
    os.environ["TUNER_ON_MISS"] = "error"
    with torch.no_grad(), without_needless_masks():
        step = case.step(stock, torch.compile(stock, backend=BACKEND, dynamic=False))
        with tuner.autotune(trials):
            logits = step.run()
        ms = race({"fused": step}, logits.clone(), rounds)["fused_ms"]
    nbytes, peaks = active_bytes(stock), peaks_of(device)
    row: Row = {"ms": ms, "gigabytes": nbytes / 1e9, "terabytes": nbytes / ms / 1e9}
    row |= {"share": peaks and nbytes / (1e3 * ms) / peaks.bytes, "device": str(device)}
    formats.write(Listing(list(row), _COLUMNS), [row], format)


if __name__ == "__main__":
    run(main)
