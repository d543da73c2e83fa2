"""A checkpoint in safetensors files, sorted into plain tensors and packed layers."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tuner.checkpoints.checkpoint import Checkpoint, PackedLayer
from tuner.checkpoints.configs import read_config
from tuner.checkpoints.layouts import Fp4, Layout, Packed, Part, layout_of
from tuner.checkpoints.schemes import Scheme, quantization
from tuner.checkpoints.source import Source
from tuner.checkpoints.tensors import Tensors
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.sparse.patterns import DENSE

_PACKED = re.compile(r"q(weight|zeros)|weight_(packed|scale.*)|compressed|bitmask")
# Shapes are known already, and x and the KV cache stay in floats wherever these are not asked for.
_UNUSED = re.compile(
    r"(weight_)?shape|(input|output|[qkv]|kv|prob)_(global_)?scale(_ub)?|[qkv]_zero_point"
)


def read_folder(source: Source) -> Checkpoint:
    """The scheme is checked before any weights are fetched."""
    config = read_config(source)
    stored, tensors = quantization(source.name, config), Tensors(source)
    generation = source.any_json("generation_config.json")
    found = Checkpoint(config, {}, {}, stored.floats, generation)
    modules: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.mapped.items():
        path, dot, last = name.rpartition(".")
        modules[path + dot][last] = tensor
    for prefix, given in modules.items():
        scheme, weight = stored.scheme_of(prefix[:-1]), given.get("weight")
        has_flat_codes = "weight_scale" in given and weight is not None and weight.dim() == 1
        if "weight_header" in given or (has_flat_codes and not scheme.layout):
            raise ValueError(
                f"{prefix}weight is packed as a converted model saves it; build the model as it"
                " was built then, and call load_state_dict (with strict=False if its head is tied)"
            )
        for stack in [name.removesuffix("_blocks") for name in given if _is_mxfp4(name, scheme)]:
            found.packed[prefix + stack] = _mxfp4_experts(tensors, prefix + stack, scheme)
            given.pop(f"{stack}_blocks"), given.pop(f"{stack}_scales", None)
        if whole := next((n for n, t in given.items() if t.dim() > 2 and t.itemsize == 1), None):
            raise ValueError(
                f"{prefix}{whole} has quantised experts in one tensor; only gpt-oss's MXFP4 is read"
                " in that form"
            )
        has_codes = weight is not None and (weight.itemsize == 1 or not weight.is_floating_point())
        marks = [*filter(_PACKED.fullmatch, given), *["weight"] * has_codes]
        if marks and not (scheme.layout or {*marks} <= {"compressed", "bitmask"}):
            raise ValueError(f"{prefix}{marks[0]} is quantised, but its config does not say how")
        is_sparse = scheme.sparsity != DENSE and weight is not None and weight.dim() == 2
        taken = []
        if marks or (is_sparse and not scheme.layout):
            layout = layout_of(scheme, given)
            found.packed[f"{prefix}weight"] = _layer(tensors, prefix, layout, not marks)
            taken = [part.name for part in layout.parts()] if marks else []
        for name, tensor in given.items():
            if name not in taken and not (stored.is_stated and _is_unused(name, tensor)):
                found.plain[prefix + name] = tensor
    return found


def _is_unused(name: str, tensor: Tensor) -> bool:
    if name in ("weight_zero_point", "input_zero_point"):  # as a symmetric scheme may save them
        return not tensor.flatten().view(torch.uint8).any()
    return bool(_UNUSED.fullmatch(name))


def _layer(tensors: Tensors, prefix: str, layout: Layout, is_optional: bool) -> PackedLayer:
    main = layout.given.get(layout.main)
    if main is None or main.dim() != 2:
        about = "is missing" if main is None else f"is {list(main.shape)}, and no matrix"
        raise ValueError(f"the tensor {prefix}{layout.main} {about}")
    flaws = (_flaw(prefix, part, layout.given.get(part.name)) for part in layout.parts())
    read = partial(_read, tensors, prefix, layout)
    flaw = next(filter(None, flaws), None)
    return PackedLayer(
        prefix + layout.main, layout.shape(), flaw, read, is_optional, scheme=layout.scheme
    )


def _is_mxfp4(name: str, scheme: Scheme) -> bool:
    return name.endswith("proj_blocks") and scheme.codes == "mxfp4"


def _mxfp4_experts(tensors: Tensors, name: str, scheme: Scheme) -> PackedLayer:
    """gpt-oss has all of its experts' codes in one tensor, with 16 bytes for each scale."""
    main = tensors.mapped[f"{name}_blocks"]
    if main.dim() != 4:
        raise ValueError(f"the tensor {name}_blocks is {list(main.shape)}; it must have four sizes")
    count, n, groups = sizes = main.shape[:3]
    parts = Part("_blocks", (*sizes, 16), (torch.uint8,)), Part("_scales", sizes, (torch.uint8,))

    def read(device: torch.device, dtype: str) -> Packed:
        blocks, scales = (tensors.read(name + p.name, device).reshape(p.shape) for p in parts)
        pairs = zip(blocks.flatten(2), scales, strict=True)
        each = ({"weight_packed": codes, "weight_scale": own} for codes, own in pairs)
        matrices: Any = (Fp4(scheme, given).packed(given, dtype).weight for given in each)
        return Packed(ExpertsWeight.stack(matrices, count))

    flaws = (_flaw(name, part, tensors.mapped.get(name + part.name)) for part in parts)
    flaw, shape = next(filter(None, flaws), None), (count, n, groups * scheme.span)
    return PackedLayer(f"{name}_blocks", shape, flaw, read, scheme=scheme)


def _flaw(prefix: str, part: Part, tensor: Tensor | None) -> str | None:
    if tensor is None:
        return f"the tensor {prefix}{part.name} is missing"
    sizes = [[size for size in shape if size != 1] for shape in (tensor.shape, part.shape)]
    if sizes[0] != sizes[1] or tensor.dtype not in part.dtypes:
        return (
            f"the tensor {prefix}{part.name} is {tensor.dtype} {list(tensor.shape)}; it must be"
            f" {' or '.join(map(str, part.dtypes))} {list(part.shape)}"
        )
    return None


def _read(
    tensors: Tensors, prefix: str, layout: Layout, device: torch.device, dtype: str
) -> Packed:
    parts = {p.name: tensors.read(prefix + p.name, device).reshape(p.shape) for p in layout.parts()}
    return layout.packed(parts, dtype)
