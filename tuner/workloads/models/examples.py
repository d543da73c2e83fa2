"""The model and the inputs of each step that is run. Whatever lists a model's calls starts here."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from tuner.workloads.models.fakes import FakeRun
from tuner.workloads.models.steps import PROBES, Step

Inputs = dict[str, Any]

CACHES = ("cache", "past_key_values", "cache_params")  # by model and by release
# The sizes of a sound or an image, if the config does not give them.
_SAMPLES, _BINS, _FRAMES, _SIDE = 16_000, 80, 100, 224


def example_steps(model: Any) -> Iterator[tuple[Step, nn.Module, Inputs]]:
    """Yield each probe that a fake model can take, the model, and the keywords to call it with.

    Make the call inside `FakeRun`, and only once, since decoding adds to its cache.
    """
    for step in PROBES:
        inputs = prefill_inputs(model, step.padded)
        if step.padded and "attention_mask" not in inputs:
            continue
        if not step.decodes:
            yield step, model, inputs
        elif model.can_generate() and (decoding := _after(model, inputs)):
            yield step, model, decoding


def prefill_inputs(model: Any, padded: bool) -> Inputs:
    step = PROBES[0]
    taken, config = inspect.signature(model.forward).parameters, model.config
    ids = torch.ones(step.batch, step.queries, dtype=torch.long)
    mask = torch.ones_like(ids)
    mask[0, 0] = not padded
    inputs: Inputs = {}
    takes_text = "input_ids" in taken
    if takes_text:
        inputs |= {n: t for n, t in (("input_ids", ids), ("attention_mask", mask)) if n in taken}
    if "decoder_input_ids" in taken:
        inputs["decoder_input_ids"] = ids
    elif model.can_generate():
        inputs["use_cache"] = True
    for name in taken.keys() & {"pixel_values", "input_features", "input_values"}:
        # Of a model that takes text, only that part is run, unless it compares text with images.
        is_needed = taken[name].default is taken[name].empty or _compares(model)
        if is_needed or not takes_text:
            inputs[name] = torch.zeros(step.batch, *_shape(name, config), dtype=model.dtype)
    return inputs


def _compares(model: Any) -> bool:
    return hasattr(model, "logit_scale") and not model.can_generate()


def _shape(name: str, config: Any) -> tuple[int, ...]:
    """Return the shape of one image or sound."""
    if name == "input_values":
        return (_SAMPLES,)
    if name == "input_features":
        return getattr(config, "num_mel_bins", _BINS), 2 * getattr(
            config, "max_source_positions", _FRAMES
        )
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or _SIDE
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    sides = (side, side) if isinstance(side, int) else side
    return *frames, getattr(config, "num_channels", 3), *sides


def _after(model: Any, prefill: Inputs) -> Inputs | None:
    """Run a prefill, and return the inputs for the next token if it has left a cache."""
    with torch.no_grad(), FakeRun():
        output = model(**prefill)
    taken = inspect.signature(model.forward).parameters
    name = next((name for name in CACHES if name in taken), None)
    cache = next((output[name] for name in CACHES if name in output), None)
    if name is None or cache is None:
        return None
    inputs = {name: cache}
    if "decoder_input_ids" in prefill:
        inputs["encoder_outputs"] = BaseModelOutput(output.encoder_last_hidden_state)
        return prefill | inputs | {"decoder_input_ids": prefill["decoder_input_ids"][:, -1:]}
    attends = any("Attention" in type(module).__name__ for module in model.modules())
    if "attention_mask" in prefill and attends:  # a recurrent model's mask is only for its prompt
        inputs["attention_mask"] = nn.functional.pad(prefill["attention_mask"], (0, 1), value=1)
    return inputs | {"input_ids": prefill["input_ids"][:, -1:], "use_cache": True}
