"""What the modules with a packed weight share."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tuner.ops.core.dtypes import LOW_PRECISION, find_dtype
from tuner.ops.weights.experts import ExpertsWeight
from tuner.ops.weights.lowbit.weight import LowBitWeight
from tuner.ops.weights.prepacked.weight import PrepackedWeight, prepack
from tuner.ops.weights.saved import SavedWeight
from tuner.ops.weights.sparse.weight import SparseWeight, sparsify


class Holder(nn.Module):
    """It moves, saves and loads a weight that may be packed."""

    weight: Any
    weight_scale: Tensor | None

    def hold(self, weight: Any, bias: Tensor | None, scale: Tensor | None) -> None:
        """Floats are parameters, and codes and their scales are buffers."""
        if isinstance(weight, SavedWeight):
            self.weight = weight
        elif scale is None:
            self.weight = as_parameter(weight)
        else:
            self.register_buffer("weight", weight.detach())
        self.register_parameter("bias", None if bias is None else as_parameter(bias))
        self.register_buffer("weight_scale", None if scale is None else scale.detach().float())

    def held(self) -> object:
        """The weight's format, to be shown."""
        return self.weight if isinstance(self.weight, SavedWeight) else self.weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and their scales are only moved: a cast would change what they stand for."""
        w = self.weight
        like = fn(torch.empty(0, dtype=w.dtype, device=w.device))
        if isinstance(w, SavedWeight):
            is_cast = like.dtype != w.dtype and self.weight_scale is None
            w = (_cast(w, like.dtype) if is_cast else w).to(like.device)
            self.weight = as_parameter(w) if isinstance(w, Tensor) else w
        fixed = {id(buffer) for buffer in self.buffers()}
        super()._apply(lambda t: t.to(like.device) if id(t) in fixed else fn(t), recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Only floats are saved as [N, K], so that a stock layer cannot take codes for them."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(w := self.weight, SavedWeight):
            saved = w.state_dict()
            destination[f"{prefix}weight"] = saved["data"]
            destination[f"{prefix}weight_header"] = saved["header"]
        elif self.weight_scale is not None:
            destination[f"{prefix}weight"] = w.flatten()

    def _load_from_state_dict(
        self,
        tensors: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """A weight that does not fit changes nothing, so the old one keeps its scale."""
        w, name = self.weight, f"{prefix}weight"
        try:
            has_weight, loaded = name in tensors, _taken(w, tensors, name)
            _check_scale(self.weight_scale, tensors.get(f"{name}_scale"), has_weight)
        except ValueError as error:
            errors.append(f"{name}: {error}")
            return
        if isinstance(w, SavedWeight) and loaded is None:
            missing += [name, f"{name}_header"]
        elif loaded is not None and metadata.get("assign_to_params_buffers"):
            self.weight = loaded
        elif loaded is not None:  # in place, where compiled code and CUDA graphs read it
            w.data.view(torch.uint8).copy_(loaded.to(w.device).data.view(torch.uint8))
        super()._load_from_state_dict(
            tensors, prefix, metadata, strict, missing, unexpected, errors
        )


def as_parameter(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that tied weights stay tied."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)


def _cast(w: SavedWeight, dtype: torch.dtype) -> Any:
    """ggml's formats take an x of any type, so they stay as they are. No fp32 kernel is sparse."""
    if isinstance(w, ExpertsWeight):
        if isinstance(_cast(w[0], dtype), PrepackedWeight):
            return w.to_dense().to(dtype)
        return w.stack((_cast(w[expert], dtype) for expert in range(len(w))), len(w))
    if isinstance(w, LowBitWeight):
        return w.cast(dtype) or prepack(w.to_dense().to(dtype))
    if isinstance(w, SparseWeight) and dtype != torch.float32:
        return sparsify(w.to_dense().to(dtype), w.pattern)
    return prepack(w.to_dense().to(dtype)) if isinstance(w, SparseWeight | PrepackedWeight) else w


def _taken(held: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """Take a packed weight out of a state dict, or shape codes. Raise unless it is like `held`."""
    header, given = tensors.pop(f"{name}_header", None), tensors.pop(name, None)
    if given is None:
        return None
    if isinstance(held, SavedWeight):
        if header is None:
            raise ValueError(f"it is {given.dtype}, and this layer holds {held}")
        loaded = held.from_state_dict({"header": header, "data": given})
        if loaded.format != held.format:
            both = (loaded, held) if str(loaded) != str(held) else (loaded.packing, held.packing)
            raise ValueError("it is {}, and this layer holds {}".format(*both))
        return loaded
    if header is not None:
        raise ValueError(f"it is packed, and this layer holds {held.dtype}")
    # torch would convert the values, which is right only for floats with no scale.
    has_codes = any(find_dtype(own.dtype) in LOW_PRECISION for own in (held, given))
    if has_codes and given.dtype != held.dtype:
        raise ValueError(f"it is {given.dtype}, and this layer holds {held.dtype}")
    if has_codes and given.shape not in (held.shape, (held.numel(),)):
        raise ValueError(f"it has the shape {tuple(given.shape)}, not {tuple(held.shape)}")
    tensors[name] = given.reshape(held.shape) if has_codes else given
    return None


def _check_scale(held: Tensor | None, given: Tensor | None, has_weight: bool) -> None:
    if held is not None and has_weight and (given is None or given.shape != held.shape):
        raise ValueError(f"it must come with a scale of the shape {tuple(held.shape)}")
