"""The picture of where a model's step spends its time."""

from collections.abc import Sequence

from markupsafe import Markup

from tuner.reports.html.markup import tag
from tuner.reports.models import LayerTime, total
from tuner.speedups import named

ABOUT = (
    "Each layer's kernel time in the patched model, times its calls. A compiled model's fused calls"
    " are in the tables below. A time with ~ is scaled from a nearby size."
    " Whatever runs between these kernels, such as RoPE and residual sums, is not counted."
)
_SIDES = ("winner", "rival", "limit")


def step_picture(layers: Sequence[LayerTime]) -> Markup:
    """Draw three bars for each layer: its winner, its rival and the hardware's limit."""
    longest = max((us or 0 for layer in layers for us in _times(layer)), default=0) or 1
    tuned = [layer for layer in layers if layer.winner_us is not None]
    whole = total(layer.winner_us for layer in tuned)

    def row(layer: LayerTime) -> Markup:
        bars = (
            tag("div", class_=f"bar {side}", style=f"width:{100 * us / longest:.1f}%")
            for side, us in zip(_SIDES, _times(layer), strict=True)
            if us is not None
        )
        share = f"{layer.winner_us / whole:.0%}" if layer.winner_us and whole else ""
        return tag(
            "tr", tag("th", layer.layer), tag("td", layer.op), _number(layer.calls),
            tag("td", *bars, class_="bars"), *_figures([layer]), _number(share),
            class_="untuned" if layer.winner_us is None else None,
        )  # fmt: skip

    rivals = named(rival for layer in layers for rival in layer.rivals)
    titles = "winner", f"rival: {rivals}" if rivals else "rival", "hardware limit"
    key = (tag("span", title, class_=f"key {s}") for s, title in zip(_SIDES, titles, strict=True))
    head = tag(
        "tr", tag("th", "layer"), tag("th", "op"), _number("calls", "th"), tag("th"),
        *(_number(f"{side} us", "th") for side in _SIDES), _number("share", "th"),
    )  # fmt: skip
    about = "all layers" if tuned == layers else f"the {len(tuned)} of {len(layers)} that are tuned"
    foot = tag(
        "tr", tag("th", about, colspan=2), _number(sum(layer.calls for layer in tuned)), tag("td"),
        *_figures(tuned), tag("td"),
    )  # fmt: skip
    parts = tag("thead", head), tag("tbody", *map(row, layers)), *[tag("tfoot", foot)] * bool(tuned)
    return tag("div", tag("p", *key), tag("table", *parts), class_="step")


def _times(layer: LayerTime) -> tuple[float | None, ...]:
    return layer.winner_us, layer.rival_us, layer.limit_us


def _figures(layers: Sequence[LayerTime]) -> list[Markup]:
    """Return the cells of these layers' summed times."""
    mark = "~" * any(layer.is_scaled for layer in layers)
    sums = [total(_times(layer)[at] for layer in layers) for at in range(len(_SIDES))]
    return [
        _number(absent if us is None else f"{before}{us:,.{int(us < 100)}f}")
        for us, absent, before in zip(sums, ("not tuned", "-", "-"), (mark, mark, ""), strict=True)
    ]


def _number(value: object, name: str = "td") -> Markup:
    return tag(name, value, class_="number")
