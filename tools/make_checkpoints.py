"""Quantise a model with compressed-tensors' own code, to check `tuner.from_pretrained` against.

    python -m tools.make_checkpoints MODEL OUT W4A16 NVFP4A16 --group-size 64

Each of its preset schemes gets a folder in OUT. Beside the checkpoint, `decoded.safetensors` has
the weights as that package decodes them. Scales come from the extremes.
"""

import copy
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import Tensor, nn

from tools.running import run


def _largest_inputs(model: Any) -> dict[nn.Module, Tensor]:
    """Of each linear layer, over some random tokens."""
    found: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, given: tuple[Tensor, ...]) -> None:
        found[layer] = given[0].abs().max()

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        model(torch.randint(model.config.vocab_size, (4, 32), generator=torch.Generator()))
    return found


def _groups(w: Any, args: Any) -> Any:
    """The values that share each scale, along the last axis."""
    if args.strategy == "block":
        rows, columns = args.block_structure
        w = torch.nn.functional.pad(w, (0, -w.shape[1] % columns, 0, -len(w) % rows))
        return w.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).transpose(1, 2).flatten(2)
    if args.strategy == "tensor":
        return w.view(1, -1)
    return w.unflatten(1, (-1, args.group_size if "group" in args.strategy else w.shape[1]))


def _set_scales(layer: Any, name: str, values: Tensor, args: Any) -> None:
    if (factor := getattr(layer, f"{name}_global_scale", None)) is not None:
        factor.copy_(generate_gparam(*values.aminmax()))
    if hasattr(layer, f"{name}_scale"):
        scale, zero = calculate_qparams(*_groups(values, args).aminmax(dim=-1), args, factor)
        getattr(layer, f"{name}_scale").copy_(scale)
        if hasattr(layer, f"{name}_zero_point"):
            getattr(layer, f"{name}_zero_point").copy_(zero)


def _write(model: Any, preset: str, group_size: int, folder: Path) -> None:
    scheme: Any = quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights = scheme.weights.model_copy(update={"group_size": group_size})
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    names, largest = [name for name, _ in model.named_parameters()], _largest_inputs(model)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            _set_scales(layer, "weight", layer.weight, scheme.weights)
            _set_scales(layer, "input", largest[layer][None], scheme.input_activations)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    decoded = {name: model.get_parameter(name).clone() for name in names}
    save_file(decoded, folder / "decoded.safetensors")


def main(
    model: Annotated[str, typer.Argument(help="A folder or a hub id.")],
    out: Path,
    presets: Annotated[list[str], typer.Argument(help="Such as W4A16, FP8_BLOCK or W8A8.")],
    group_size: Annotated[int, typer.Option(help="For the presets that have 128.")] = 128,
) -> None:
    """Write a checkpoint of the model in each scheme."""
    floats = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    with torch.no_grad():
        for preset in presets:
            _write(copy.deepcopy(floats), preset, group_size, out / preset)


if __name__ == "__main__":
    run(main)
