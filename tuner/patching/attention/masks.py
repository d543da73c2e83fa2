"""The bounds on each sequence's keys that one of transformers' masks stands for.

The mask stays the model's own, so whatever is done with it still works. It carries its bounds as an
attribute, which a new tensor lacks, and they only count until it is written to.
"""

import math
import sys
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from tuner.ops.core import torch_internals
from tuner.patching.attention.ragged import Ragged, packed_in, ragged_in
from tuner.patching.attention.seals import Seal, is_untouched
from tuner.patching.conditions import is_observed

_MOST_CALLERS = 10  # between `generate`'s preparation of inputs and the making of a mask


class Bounds(NamedTuple):
    """The arguments of a causal `tuner.attention`, and how many of the keys it need be given.

    A batch whose sequences lie end to end has only `ragged` and any window.
    """

    starts: Tensor | None = None
    lens: Tensor | None = None
    window: int | None = None
    used: int | None = None
    key_mask: Tensor | None = None
    ragged: Ragged | None = None


def with_bounds(mask: Tensor, given: dict[str, Any]) -> Tensor:
    """A new mask, made from these arguments, with its bounds if it is no more than that."""
    compiling = torch.compiler.is_dynamo_compiling()
    if is_observed() or not (compiling or _is_real(mask)):
        return mask
    bounds = _bounds_in(mask, given)
    if bounds is None:
        return mask
    if not compiling and not mask.is_contiguous() and _is_for_generate():
        mask = mask.contiguous()
    mask.tuner_bounds = *bounds, None if compiling else Seal(mask)  # type: ignore[attr-defined]
    return mask


def bounds_of(mask: Tensor) -> Bounds | None:
    """What `with_bounds` found, if the mask is still the same."""
    held = getattr(mask, "tuner_bounds", None)
    return Bounds(*held[:-1]) if held is not None and is_untouched(mask, held[-1]) else None


def batch_bounds(mask: Tensor, given: dict[str, Any]) -> Bounds | None:
    """Continuous batching makes its own masks. The first layer to get one checks it."""
    starts: Any = given.get("cu_seq_lens_q"), given.get("cu_seq_lens_k")
    if "write_index" not in given or not _can_read(mask) or mask.dtype == torch.bool:
        return None
    if not all(isinstance(own, Tensor) and own.dtype == torch.int32 for own in starts):
        return None
    is_seen, window = mask[:, 0] == 0, given.get("sliding_window")
    if not (is_seen | (mask[:, 0] <= torch.finfo(mask.dtype).min)).all():
        return None
    if not (ragged := ragged_in(is_seen, starts[0], starts[1], window)):
        return None
    bounds = Bounds(window=window, ragged=ragged)
    mask.tuner_bounds = *bounds, Seal(mask)  # type: ignore[attr-defined]
    return bounds


def bounds_of_all(key: Tensor, window: Any) -> Bounds:
    """Bounds that hide no key. Decoding is tuned with bounds, whether a batch needs them or not."""
    batch, _, keys, _ = key.shape
    window = window if isinstance(window, int) and window >= keys else None
    if not _can_read(key):  # a graph must own its tensors
        return Bounds(*_whole_rows(batch, keys, key.device), window)
    stream = torch_internals.raw_stream(key.device.index) if key.is_cuda else 0
    return Bounds(*_shared_whole_rows(batch, keys, key.device, stream), window)


def _whole_rows(batch: int, keys: int, device: torch.device) -> tuple[Tensor, Tensor]:
    starts = torch.zeros(batch, dtype=torch.int32, device=device)
    return starts, starts + keys


@lru_cache(maxsize=16)
def _shared_whole_rows(
    batch: int, keys: int, device: torch.device, stream: int
) -> tuple[Tensor, Tensor]:
    """They are made once for all the layers of a step, on the stream that reads them."""
    return _whole_rows(batch, keys, device)


def _bounds_in(mask: Tensor, given: dict[str, Any]) -> Bounds | None:
    batch, heads, queries, keys = mask.shape
    window = given.get("local_size")
    if heads != 1:
        return None
    is_plain = given.get("attention_mask") is None and _is_causal(
        given.get("mask_function", causal_mask_function), window
    )
    if is_plain and _stands_for_no_mask(queries, keys, given):
        return Bounds()
    can_read = _can_read(mask)
    if not (is_plain or can_read):
        return None
    end = given.get("q_offset", 0) - given.get("kv_offset", 0) + queries
    end = int(end) if can_read else end
    if not isinstance(end, Tensor) and not 0 < end <= keys:
        return None
    starts = torch.zeros(batch, dtype=torch.int32, device=mask.device)
    lens = (starts + end).int()
    # A prefill reads only the slots that are filled. Decoding keeps its shape, for graphs.
    used = end if queries > 1 and not isinstance(end, Tensor) else None
    if is_plain:
        return Bounds(starts, lens, window or None, used)
    is_seen = mask[:, 0] if mask.dtype == torch.bool else mask[:, 0] == 0
    key_mask = is_seen.any(1)
    starts = key_mask.to(torch.uint8).argmax(1).int()
    positions = torch.arange(keys, device=mask.device)
    last = torch.arange(end - queries, end, device=mask.device)[:, None]
    implied = (positions >= starts[:, None, None]) & (positions <= last)
    if window:
        implied &= positions > last - window
    if torch.equal(is_seen, implied):
        is_unpadded = _stands_for_no_mask(queries, keys, given) and not starts.any()
        return (
            Bounds() if is_unpadded and end == keys else Bounds(starts, lens, window or None, used)
        )
    if torch.equal(is_seen, implied & key_mask[:, None]):  # right padding, or holes
        return Bounds(starts, lens, window or None, used, key_mask[:, :used].to(torch.uint8))
    ragged = packed_in(is_seen, window or None)
    return Bounds(window=window or None, ragged=ragged) if ragged else None


def _stands_for_no_mask(queries: int, keys: int, given: dict[str, Any]) -> bool:
    """Some transformers mask a plain prefill under capture, where it must call the same kernel."""
    return bool(
        not torch.compiler.is_compiling()
        and given.get("allow_is_causal_skip", True)
        and 1 < queries == keys < (given.get("local_size") or math.inf)
    )


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and (tensor.is_cuda or tensor.is_cpu)


def _can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or not _is_real(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_for_generate() -> bool:
    """Whether `generate` asked for the mask. It makes it contiguous, and a copy has no bounds."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_CALLERS):
        if frame is None or frame.f_code.co_name == "prepare_inputs_for_generation":
            return frame is not None
        frame = frame.f_back
    return False


def _is_causal(function: Any, window: int | None) -> bool:
    """Whether a mask's function is transformers' own causal one, with any window."""
    if not window:
        return function is causal_mask_function
    if torch.compiler.is_compiling():  # it cannot look into a closure
        return False
    return _same_function(function, sliding_window_causal_mask_function(window))


def _same_function(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_function, one, other))
    if not (hasattr(one, "__code__") and hasattr(other, "__code__")):
        return type(one) is type(other) is int and one == other
    held = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (one, other))
    return one.__code__ is other.__code__ and _same_function(*held)
