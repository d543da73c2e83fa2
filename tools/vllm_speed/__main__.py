"""Time vLLM with and without the plug-in, in turns on one card, on random weights.

    TUNER_DB=bundle python -m tools.vllm_speed qwen2.5-7b --form int4

It runs where vLLM and the serving half are installed. vLLM has a sparse model as a dense one.
"""

import json
import multiprocessing
import statistics
import sys
from typing import Annotated, Any

import torch
import typer

from tools.running import run
from tools.table_workloads import OPEN_MODELS
from tools.vllm_speed import engine, weights
from tools.vllm_speed.network import only_loopback
from tuner.workloads.models.presets import PRESETS

_CLASSES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3_moe": "Qwen3Moe"}
MODELS = PRESETS | {
    "qwen3-30b-a3b": OPEN_MODELS["qwen3-30b-a3b"] | {"num_hidden_layers": 8}
}  # of 48
WORK = {"decoding, batch 1": 1, "decoding, batch 16": 16, f"prefill of {engine.PROMPT}": 0}
_CHECKED = ((1, 600), (16, 64), (1, engine.PROMPT))  # batches and prompts


class Side:
    def __init__(self, is_ours: bool, *arguments: Any) -> None:
        spawning = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawning.Pipe()
        given = theirs, {"TUNER_VLLM": str(int(is_ours))}, *arguments
        self._process = spawning.Process(target=engine.serve, args=given, daemon=True)
        self._process.start()
        theirs.close()

    def __call__(self, *request: Any) -> Any:
        self._pipe.send(request)
        return self._pipe.recv()


def fields_of(model: str) -> dict[str, Any]:
    if model not in MODELS:
        raise ValueError(f"the model must be one of {', '.join(MODELS)}, not {model!r}")
    kind = _CLASSES[str(MODELS[model]["model_type"])]
    return {**MODELS[model], "architectures": [f"{kind}ForCausalLM"], "tie_word_embeddings": False}


def distance(first: Side, second: Side) -> float:
    """Between their log-probabilities, as a share of how those vary from word to word."""
    a, b = (
        torch.tensor([row for shape in _CHECKED for row in side("logprobs", *shape)])
        for side in (first, second)
    )
    return float((a - b).norm() / (a - a.mean(1, keepdim=True)).norm())


def raced(stock: Side, ours: Side, batch: int, on_gpu: bool, rounds: int) -> list[float]:
    """The median milliseconds of each side."""
    times = [[side("milliseconds", batch, on_gpu) for side in (stock, ours)] for _ in range(rounds)]
    return [*map(statistics.median, zip(*times, strict=True))]


def main(
    model: str,
    form: Annotated[str, typer.Option(help=f"One of {', '.join(weights.FORMS)}.")] = "bf16",
    rounds: int = 5,
    settings: Annotated[str, typer.Option(help="More arguments of vllm.LLM, in JSON.")] = "{}",
) -> None:
    if form not in weights.FORMS:
        raise ValueError(f"--form must be one of {', '.join(weights.FORMS)}, not {form!r}")
    only_loopback()
    fields, given = fields_of(model), {"gpu_memory_utilization": 0.4} | json.loads(settings)
    sides = []
    for is_ours in (False, True):  # one at a time, since ours races as it starts
        sides.append(Side(is_ours, fields, form, not is_ours, given))
        print(f"{'ours' if is_ours else 'vLLM'} starts in {sides[-1]('started'):.1f} s")
    print(f"the log-probabilities differ by {distance(*sides):.3f} of their spread")
    for work, batch in WORK.items():
        for clock, on_gpu in (("GPU busy", True), ("wall", False)):
            stock, ours = raced(sides[0], sides[1], batch, on_gpu, rounds)
            print(f"{work}, {clock}: vLLM {stock:.3f} ms, ours {ours:.3f} ms, {stock / ours:.3f}x")
            sys.stdout.flush()


if __name__ == "__main__":
    run(main)
