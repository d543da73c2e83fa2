"""`tuner report`: a database as one page, which loads nothing from anywhere."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TypeVar

from markupsafe import Markup

import tuner
from tuner.ops import OPERATORS, get_operator
from tuner.ops.core.workload import format_pairs, format_shape
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.reports import comparison
from tuner.reports.html import charts, steps
from tuner.reports.html.markup import FILTERS, filtered_by, table, tag
from tuner.reports.models import StepTime
from tuner.reports.roofline import Roofline, peaks_of
from tuner.reports.tables import figures, listings
from tuner.reports.tables.formats import Column, Row
from tuner.reports.tables.pivot import by_sparsity
from tuner.schedules import GENERATED
from tuner.schedules.device import Device
from tuner.search_db import Database
from tuner.search_db.records import Mark
from tuner.speedups import means, named
from tuner.stored import readable
from tuner.workloads.models.engines import with_engine_forms
from tuner.workloads.models.presets import PRESETS, preset_recording
from tuner.workloads.models.steps import PROBES

T = TypeVar("T")

_MOST_SEARCHES = 200  # behind one curve
_ABOUT = "The best generated kernel's speed-up over the fastest call you would have without it."
_SUMMARY = (
    Column("op", "op"), Column("dtype", "dtype"), Column("sparsity", "sparsity"),
    Column("rival", "rival"), Column("workloads", "workloads", "{}"),
    Column("geometric mean", "mean", "{:.2f}x"), Column("lowest", "lowest", "{:.2f}x"),
    Column("slower", "slower", "{}"),
    Column("faster in graphs only", lambda row: row["graphs_only"] or None, "{}", optional=True),
    Column("mean over dense", "over_dense", "{:.2f}x", optional=True),
)  # fmt: skip


def page(
    database: Database,
    match: listings.Match,
    rows: Sequence[Row],
    changes: tuple[list[Row], str] | None,
    times: Sequence[StepTime],
) -> str:
    """`rows` are the database's matching winners, and `changes` their comparison with another's.

    `times` are the steps of a model, if the page is of one.
    """
    shown = set(map(listings.row_key, rows))
    keys = [key for key in database.changed(Mark()) if match(*key)]
    devices = {str(Device(**device)): Device(**device) for device, _ in keys}
    keys = [key for key in keys if listings.row_key(listings.key_fields(*key)) in shown]
    pivot, patterns = by_sparsity(rows)
    rows = _costliest_first(rows)
    best = listings.MODEL_BEST if any("layers" in row for row in rows) else listings.BEST
    toned = [row | {"tone": "loss" if _is_loss(row) else None} for row in rows]
    pictures = [
        _figure((t.device, *t.caption), steps.step_picture(t.layers), filtered_by(vars(t)))
        for t in times
    ]
    sections = [
        _section("Where a step's time goes", steps.ABOUT, pictures) if pictures else None,
        _section("Summary", " ".join([_ABOUT, *figures.notes(rows)]),
                 [table(_SUMMARY, list(_summary(rows)))]),
        _section("Against the other database", f"{changes[1]}.",
                 [table(comparison.COLUMNS, changes[0])] * bool(changes[0])) if changes else None,
        _section("Best configs", "Rows where the rival, or dense, is faster are marked.",
                 [table(best.columns, toned)]),
        _section("Speed-up by layer", "Generated over its rival: blue gains, and orange loses."
                 " A gain with * holds in CUDA graphs only.",
                 list(_heat_maps(rows))),
        _section("Sparsity", "Each pattern's speed-up over the best dense kernel, with lifting.",
                 [table(pivot.columns, patterns)] * bool(patterns)),
        _section("Rooflines", "Each dense winner under its device's peak rates. Hollow dots are too"
                 " short for those to matter; one above the line stays in the cache.",
                 list(_rooflines(rows, devices))),
        _section("Search convergence", "The median search, and dashed, the slowest tenth.",
                 list(_convergence(database, keys))),
    ]  # fmt: skip
    style, script = (Path(__file__).with_suffix(s).read_text("utf-8") for s in (".css", ".js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    places = ", ".join(dict.fromkeys([*(t.device for t in times), *(r["device"] for r in rows)]))
    about = f"{len(rows):,} winners on {places}. tir-tuner {tuner.__version__}."
    return Markup("<!doctype html>\n") + tag(
        "html",
        tag("head", head, tag("title", "tir-tuner report"), tag("style", Markup(style))),
        tag(
            "body", tag("h1", "tir-tuner report"), tag("p", about), _filters(rows),
            *filter(None, sections), tag("script", Markup(script)),
        ),
        lang="en",
    )  # fmt: skip


def _costliest_first(rows: Sequence[Row]) -> list[Row]:
    """Order each device's operators by the time that their winners take together."""
    costs: defaultdict[tuple[str, str], float] = defaultdict(float)
    for row in rows:
        costs[row["device"], row["op"]] += row["latency_us"] or 0
    return sorted(rows, key=lambda row: (row["device"], -costs[row["device"], row["op"]]))


def _is_loss(row: Row) -> bool:
    return any((row[name] or 1) < 1 for name in ("speedup", "over_dense"))


def _section(title: str, about: str, parts: Sequence[Markup]) -> Markup:
    content = tag("div", *parts, class_="parts") if parts else tag("p", "Nothing to show.")
    return tag("section", tag("h2", title), tag("p", about), content)


def _filters(rows: Sequence[Row]) -> Markup:
    def menu(name: str) -> Markup:
        options = (tag("option", value, value=value) for value in sorted({r[name] for r in rows}))
        return tag(
            "label", name, tag("select", tag("option", "all", value=""), *options, name=name)
        )

    words = Markup('<input type="search" name="words" placeholder="4096 hopper">')
    return tag("form", *map(menu, FILTERS), tag("label", "rows with", words), autocomplete="off")


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _kind(row: Row) -> tuple[str, ...]:
    return tuple(row[name] for name in FILTERS)


def _figure(caption: Iterable[object], picture: Markup, attributes: dict[str, object]) -> Markup:
    title = " \N{MIDDLE DOT} ".join(str(part) for part in caption if part and part != DENSE)
    return tag("figure", tag("figcaption", title), picture, **attributes)


def _rivalled(row: Row) -> tuple[object, ...]:
    """Rows that agree in this share a mean."""
    return *_kind(row), figures.comparison(row).group


def _summary(rows: Sequence[Row]) -> Iterator[Row]:
    for group in _grouped(rows, _rivalled):
        gains = [row["over_dense"] for row in group if (row["over_dense"] or 0) > 0]
        over_dense = geometric_mean(gains) if gains else None
        for mean in means(map(figures.comparison, group)):
            yield group[0] | mean._asdict() | {"over_dense": over_dense}


def _heat_maps(rows: Sequence[Row]) -> Iterator[Markup]:
    """Draw speed-ups with the size that varies by call across, and the layer's sizes down."""
    names: dict[str, str] = {}
    for model, fields in PRESETS.items():
        calls = with_engine_forms(preset_recording(fields, "bf16", 1).calls[PROBES[0]])
        for call in sorted(calls, key=lambda call: call.name != "o"):  # it has the sizes of q
            sizes = format_shape(call.workload.shape).partition("x")[2]
            if call.workload.op == "gemm":
                names.setdefault(sizes, f"{model} {call.name}")
    timed = (row for row in rows if row["speedup"] and readable(row))
    for group in _grouped(timed, lambda row: (_rivalled(row), format_pairs(row["options"]))):
        first, op = group[0], get_operator(group[0]["op"])
        across = op.request_sizes[-1] if op.request_sizes else op.size_names[0]
        down = [name for name in op.size_names if name != across]
        cells: defaultdict[str, dict[str, tuple[float, bool]]] = defaultdict(dict)
        for row in sorted(group, key=lambda row: [row["shape"][name] for name in down]):
            sizes = format_shape({name: row["shape"][name] for name in down})
            label = f"{sizes} ({names[sizes]})" if down == ["n", "k"] and sizes in names else sizes
            cells[label][str(row["shape"][across])] = row["speedup"], row["graphs_only"]
        columns = sorted({name for row in cells.values() for name in row}, key=int)
        picture = charts.heat_map(f"{' x '.join(down)} \\ {across}".lstrip(" \\"), columns, cells)
        over = f"over {named(row['rival'] for row in group)}"
        caption = *_kind(first), format_pairs(first["options"]), over
        yield _figure(caption, picture, filtered_by(first))


def _rooflines(rows: Sequence[Row], devices: dict[str, Device]) -> Iterator[Markup]:
    """Draw one picture for each peak rate, which depends on the type of the arithmetic."""
    dots = []
    for row in rows:
        workload, peaks = readable(row), peaks_of(devices[row["device"]])
        if workload and peaks and workload.sparsity == DENSE and row["latency_us"]:
            op, roofline = OPERATORS[workload.op], Roofline.of(workload, peaks)
            flops, share = op.flops(workload), roofline.floor_us / row["latency_us"]
            point = flops / op.traffic(workload), flops / row["latency_us"] / 1e6
            title = f"{workload}: bound by {roofline.bound}, {share:.0%} of the roofline"
            dot = point, title, {"class_": roofline.bound, **filtered_by(row)}
            rates = peaks.bytes / 1e6, float(f"{flops / roofline.compute_us / 1e6:.3g}")
            dots.append((row, rates, dot))
    for group in _grouped(dots, lambda dot: (dot[0]["device"], dot[0]["dtype"], dot[1])):
        (first, (bandwidth, peak), _), own = group[0], [dot for *_, dot in group]
        caption = first["device"], first["dtype"], f"{1000 * bandwidth:,.0f} GB/s, {peak:g} TFLOP/s"
        picture = charts.roofline(own, bandwidth, peak)
        yield _figure(caption, picture, filtered_by(first, ("device", "dtype")))


def _convergence(database: Database, keys: Sequence[tuple[Row, Row]]) -> Iterator[Markup]:
    for group in _grouped(keys, lambda key: (repr(key[0]), key[1]["op"])):
        searches = []
        for key in group[:: -(-len(group) // _MOST_SEARCHES)]:
            ours = [trial for trial in database.trials(*key) if trial.backend == GENERATED]
            speeds = [1 / trial.latency_us if trial.latency_us else 0 for trial in ours]
            if len(speeds) > 1 and (best := max(speeds)):
                searches.append([speed / best for speed in speeds])
        if searches:
            first = listings.key_fields(*group[0])
            caption = first["device"], first["op"], f"searches: {len(searches)}"
            yield _figure(
                caption, charts.convergence(searches), filtered_by(first, ("device", "op"))
            )
