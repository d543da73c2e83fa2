"""Choose the codes and the scales that come nearest to a block's values."""

import torch
from torch import Tensor

from tuner.ops.weights.ggml.blocks import Fields, float_type
from tuner.ops.weights.ggml.formats import Format, Numbers

# Each is a start for least squares: how many codes are added to those that span a group.
_STRETCHES = (-1.0, -0.7, -0.4, -0.2, 0.0, 0.2, 0.4, 0.7, 1.0)


def fit(format: Format, values: Tensor) -> Fields:
    """Fit a format's fields to fp32 blocks of [count, size]."""
    if format.scales is None:
        return _rounded(format, values)
    groups = values.unflatten(1, (format.groups, format.group))
    scale, low = _best_lines(groups, format.codes, format.mins is not None)
    d, scales = _coded(format, scale, format.scales)
    dmin, mins = _coded(format, low, format.mins) if format.mins else (None, None)
    shifted = groups if dmin is None or mins is None else groups + dmin * mins
    codes = _nearest(shifted * _inverse(d * scales), format.codes).flatten(1)
    others = (t if t is None else t.flatten(1) for t in (scales, mins, dmin))
    return Fields(codes, d.flatten(1), *others)


def _inverse(divisor: Tensor, dividend: float = 1) -> Tensor:
    """Divide, giving zero where the quotient is not finite."""
    return (divisor.new_full((), dividend) / divisor).nan_to_num(0, 0, 0)


def _nearest(values: Tensor, numbers: Numbers) -> Tensor:
    return values.round().clamp_(*numbers.limits)


def _largest(values: Tensor, axis: int = -1) -> Tensor:
    """Pick the value of the largest magnitude, with its sign."""
    return values.gather(axis, values.abs().argmax(axis, keepdim=True))


def _rounded(format: Format, values: Tensor) -> Fields:
    """With one scale for a block, ggml searches nothing, and these are its very codes."""
    zero, top = format.codes.zero, 2**format.codes.bits - 1
    if format.dmin_at is not None:
        low, high = values.aminmax(dim=1, keepdim=True)
        d = (high - low) / top
        return Fields(((values - low) * _inverse(d) + 0.5).floor().clamp(max=top), d, dmin=low)
    largest = _largest(values)
    if format.d_bytes == 4:
        inverse = _inverse(largest, format.extreme)
        return Fields(_nearest(values * inverse, format.codes), _inverse(inverse))
    d = (largest if format.extreme < 0 else largest.abs()) / format.extreme
    scaled = values * _inverse(d)
    if format.extreme > 0:
        return Fields((scaled.double().abs() + 0.5).floor().copysign(scaled), d)
    return Fields((scaled + (zero + 0.5)).floor().clamp(max=top) - zero, d)


def _best_lines(groups: Tensor, numbers: Numbers, shifted: bool) -> tuple[Tensor, Tensor]:
    """Find each group's `scale` and `low` such that `scale * code - low` fits it best."""

    def mean(t: Tensor) -> Tensor:
        return t.mean(-1, keepdim=True)

    least, most = numbers.limits
    start = groups.amin(-1, keepdim=True).clamp(max=0) * shifted
    span = groups.amax(-1, keepdim=True) - start if shifted else _largest(groups)
    unit, centre = (groups - start) * _inverse(span), mean(groups)
    best: tuple[Tensor, ...] = torch.full_like(span, -torch.inf), torch.zeros_like(span), -start
    for stretch in _STRETCHES:
        codes = _nearest(unit * ((most if shifted else least) + stretch), numbers)
        middle, square, product = mean(codes), mean(codes * codes), mean(codes * groups)
        scale, low = product * _inverse(square), torch.zeros_like(span)
        if shifted:  # a free line, unless its `low` would be negative
            slope = (product - middle * centre) * _inverse(square - middle * middle)
            low = (slope * middle - centre).clamp(min=0)
            scale = torch.where(low > 0, slope, scale)
        gain = scale * product - low * centre  # the mean square less that of the error
        better = gain > best[0]
        found = gain, scale, low
        best = tuple(torch.where(better, *pair) for pair in zip(found, best, strict=True))
    return best[1], best[2]


def _coded(format: Format, values: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
    """A block's stored factor, and its groups' multiples of that."""
    least, most = numbers.limits
    factor = (_largest(values, 1) / (least or most)).to(float_type(format)).float()
    return factor, _nearest(values * _inverse(factor), numbers)
