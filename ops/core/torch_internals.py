"""Whether torch is transforming the code that runs, which only its own operators can follow."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

_in_functorch = torch._C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Under `torch.func` or forward-mode AD, where a tensor may have a tangent or no memory."""
    return forward_ad._current_level >= 0 or _in_functorch()


def may_differentiate(*tensors: Tensor) -> bool:
    """Whether a derivative of a result of these tensors may be asked for."""
    return is_transformed() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
