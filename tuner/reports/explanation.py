"""`tuner explain`: which kernel serves a workload, why, and how near it is to the limit."""

import os
from collections.abc import Iterator

from tuner.candidates import Candidate
from tuner.freshness import is_stale, recheck
from tuner.ops import Workload, get_operator
from tuner.ops.core.workload import format_shape
from tuner.reports.roofline import LATENCY_US, Roofline, peaks_of
from tuner.reports.tables import figures, formats, layout
from tuner.reports.tables.formats import Column, Listing, Row
from tuner.reports.tables.listings import (
    WORKLOAD_COLUMNS,
    WORKLOAD_FIELDS,
    describe_kernel,
    kernel_fields,
)
from tuner.runtime.borrowing.loans import Loans
from tuner.runtime.borrowing.rules import is_served, may_borrow
from tuner.runtime.lookup import Lookup, Offer
from tuner.runtime.misses import search_command
from tuner.schedules import GENERATED, plain_template
from tuner.schedules.device import Device
from tuner.schedules.template import GeneratedTemplate
from tuner.schedules.vendor.baseline import Baseline
from tuner.schedules.vendor.rivals import rival_name
from tuner.search_db import Standing
from tuner.speedups import call_us, sides
from tuner.stored import local_device

_KERNEL = Column("kernel", describe_kernel)
EXPLAINED = Listing(
    (*WORKLOAD_FIELDS, "device", "backend", "template", "config", "why", "borrowed",
     "tuned_shape", "latency_us", "stale", "bound", "roofline", "memory_us", "compute_us", "peaks",
     "rivals", "generated_us", "vendor_us", *figures.FIELDS),
    (*WORKLOAD_COLUMNS, Column("us", "latency_us", "{:.1f}"), Column("bound", "bound"),
     *figures.COLUMNS,
     Column("roofline", "roofline", "{:.0%}"), _KERNEL, Column("why", "why")),
)  # fmt: skip
_RIVALS = Listing(
    (),
    (Column("rank", "rank", "{}"), Column("us", "latency_us", "{:.1f}"),
     Column("noise", "noise", "{:.1%}"), Column("backend", "backend"),
     Column("note", "note", optional=True), _KERNEL),
)  # fmt: skip


def explain(lookup: Lookup, workload: Workload, device: Device) -> tuple[Row, Offer | None]:
    """Describe the kernel that serves. Its times and roofline are those of the tuned shape."""
    offer, peaks = lookup.serving(workload, device), peaks_of(device)
    row: Row = dict.fromkeys(EXPLAINED.fields) | workload.to_json() | {"device": str(device)}
    row["borrowed"] = False
    if offer is None:
        plain = plain_template(workload.op)
        row |= {"backend": plain.backend, "template": plain.name, "config": {}, "rivals": []}
        row |= _missed(lookup, workload, device)
    else:
        recheck([(offer.winner.device, offer.winner.workload, offer.standing.trial)])
        row |= kernel_fields(offer.standing.trial) | {
            "why": _why(offer, workload, device),
            "tuned_shape": offer.tuned.shape,
            "latency_us": round(offer.standing.latency_us, 3),
            "stale": is_stale(offer.standing.trial),
            "rivals": list(_rivals(offer, workload, device)),
        }
        row |= figures.fields(offer.tuned, device, *sides(offer.winner.standings))
    if peaks:
        roofline = Roofline.of(offer.tuned if offer else workload, peaks)
        row |= {name: round(us, 3) for name, us in vars(roofline).items()}
        row |= {"bound": roofline.bound, "peaks": peaks.source}
        row["roofline"] = offer and round(roofline.floor_us / offer.standing.latency_us, 4)
    return row, offer


def write_text(row: Row, workload: Workload) -> None:
    room = min(layout.width(), 100)
    title = Column("", lambda row: f"{workload} on {row['device']}").text(row)
    print("\n".join(layout.wrapped(title, room)))
    lines = {"runs": _KERNEL.text(row), "why": Column("", "why").text(row), "bound": _bound(row)}
    if row["generated_us"]:
        lines["speed"] = Column("", _speed).text(row)
    for name, text in lines.items():
        print(f"  {name:<7}" + f"\n{' ' * 9}".join(layout.wrapped(text, room - 9)))
    if row["rivals"]:
        print()
        formats.write(_RIVALS, row["rivals"], "table")
    print()


def sources(offer: Offer | None, workload: Workload, device: Device) -> dict[str, str]:
    """Return the declaration, and the best generated kernel's TIR and code, by title."""
    from tuner.schedules.toolchain.build import lower

    texts = {"TensorIR declaration": get_operator(workload.op).declaration_text(workload)}
    standings = [offer.standing, *offer.winner.standings] if offer else []
    for candidate in filter(None, (Candidate.of(standing.trial) for standing in standings)):
        template, config = candidate.template, candidate.config
        if isinstance(template, GeneratedTemplate) and candidate.accepts(workload, device):
            tir = template.trace(config, workload, device)
            texts[f"TIR of {candidate}"], module = tir.script(), lower(template, tir, device)
            if device.target == "cuda":
                return texts | {"Generated CUDA": module.imports[0].inspect_source("cuda")}
            return texts | {"Generated assembly": module.inspect_source("asm")}
    return texts


def _why(offer: Offer, workload: Workload, device: Device) -> str:
    ours = offer.standing
    standings = [
        standing
        for standing in offer.winner.standings
        if standing is ours or not _is_fallback(standing, offer.tuned, device)
    ]
    race = f"the race of {offer.winner.created_at[:10]}"
    race += ", in the shipped table" * offer.is_shipped
    parts = []
    if offer.tuned != workload:
        parts.append(f"The nearest record that takes it is {offer.tuned}, whose times these are.")
    if ours is not offer.winner.standings[0]:
        parts.append(f"It is the first of {race} that may serve it.")
    elif len(standings) == 1:
        beside = ", but for our own fallback" * (len(offer.winner.standings) > 1)
        parts.append(f"It was alone in {race}{beside}.")
    elif (gain := _lead(ours, standings[1], device)) is None:
        parts.append(f"Its kernel won {race}, but a call from Python uses up its lead.")
    elif gain >= 0:
        parts.append(f"It won {race}; the runner-up takes {gain:.1%} longer.")
    else:
        parts.append(f"It held its place in {race}: no rival that may serve gained beyond noise.")
    if is_stale(ours.trial):
        parts.append(
            "Its code or compiler has changed since; run `tuner db verify` on that device."
        )
    return " ".join(parts)


def _lead(first: Standing, second: Standing, device: Device) -> float | None:
    """Return how much longer the second takes, or None if the first's call eats up its gain."""
    ours, theirs = first.latency_us, second.latency_us
    if first.trial.backend == GENERATED != second.trial.backend and ours <= theirs:
        ours += call_us(device.target)
        return theirs / ours - 1 if ours <= theirs else None
    return theirs / ours - 1


def _is_fallback(standing: Standing, workload: Workload, device: Device) -> bool:
    trial = standing.trial
    is_vendors = trial.backend != GENERATED
    return is_vendors and not rival_name(trial.backend, trial.template, workload, device)


def _speed(row: Row) -> str:
    return " ".join([f"{figures.comparison(row)}.", *figures.notes([row])])


def _missed(lookup: Lookup, workload: Workload, device: Device) -> Row:
    """A borrowed config is given no time, since none is kept for it."""
    row: Row = {}
    untuned = ""
    if may_borrow(lookup, workload, device):
        loan = Loans(lookup.path, device).find(workload)
        if loan is None:
            untuned = " Its first call will try to borrow a config."
        elif loan.candidate and is_served(loan):
            template, config = loan.candidate.template, loan.candidate.config.to_json()
            row = {"backend": GENERATED, "template": template.name, "config": config}
            row["borrowed"] = True
            untuned = (
                f" Its config is borrowed from {loan.origin}, and was checked against the"
                f" reference here, at {format_shape(loan.checked.shape)}."
            )
        else:
            untuned = " No borrowed config was both right and faster than torch."
    cause, command = _cause(lookup, workload, device), search_command(workload, device)
    return row | {"why": f"It is a miss: {cause}.{untuned} Run `{command}`."}


def _cause(lookup: Lookup, workload: Workload, device: Device) -> str:
    cause = "no record of its kind is within twice its sizes"
    if next(lookup.offers(workload, device), None):
        cause = "no config of the nearby records takes it"
    elif other := lookup.why_missed(workload, device):
        cause = other
    elif allowed := os.environ.get("TUNER_BACKENDS"):
        cause += f", with TUNER_BACKENDS={allowed}"
    return cause


def _rivals(offer: Offer, workload: Workload, device: Device) -> Iterator[Row]:
    def note(standing: Standing) -> str | None:
        if standing is offer.standing:
            return "runs"
        if (candidate := Candidate.of(standing.trial)) is None:
            return "unknown config"
        if isinstance(candidate.template, Baseline):
            return "only timed"
        if _is_fallback(standing, offer.tuned, device):
            return "our fallback"
        if not candidate.serves(workload, offer.tuned, device):
            can_tell = candidate.generated or local_device(device.to_json())
            return "refuses these sizes" if can_tell else "needs that device"
        return "less accurate" if candidate.template.is_baseline(workload) else None

    for rank, standing in enumerate(offer.winner.standings, 1):
        times = {"latency_us": round(standing.latency_us, 3), "noise": round(standing.noise, 4)}
        yield {"rank": rank, **kernel_fields(standing.trial), **times, "note": note(standing)}


def _bound(row: Row) -> str:
    if row["bound"] is None:
        return "unknown: this device's peak rates are not known, and it cannot be measured here"
    floors = (
        f"At the peak rates of {row['peaks']}, its memory traffic takes {row['memory_us']:.3g} us"
        f" and its arithmetic {row['compute_us']:.3g} us."
    )
    if row["bound"] == "latency":
        return (
            f"by latency. {floors} Both are less than the {LATENCY_US:g} us that any call may take,"
            " so only fewer, larger calls would gain."
        )
    if not (share := row["roofline"]):
        return f"by {row['bound']}. {floors}"
    cause = ", since its operands stay in the cache" * (share > 1 and row["bound"] == "memory")
    return f"by {row['bound']}. {floors} It reaches {share:.0%} of that roofline{cause}."
