"""The fields, columns and notes that set a generated kernel beside its rival, in any listing."""

from collections.abc import Sequence

from tuner.ops import Workload
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.reports.tables.formats import Column, Row
from tuner.schedules.device import Device
from tuner.schedules.vendor.baselines.gemm import GemmBaseline
from tuner.speedups import CPU_CALL_US, GPU_LAUNCH_US, Comparison, Timed, call_us, needs_graphs

FIELDS = ("rival", "speedup", "graphs_only", "call_us")  # beside `generated_us` and `vendor_us`
COLUMNS = (
    Column("generated us", "generated_us", "{:.1f}"),
    Column("rival", "rival"),
    Column("rival us", "vendor_us", "{:.1f}"),
    Column("speed-up", "speedup", "{:.2f}x"),
    Column("only in", lambda row: "graphs" if row["graphs_only"] else None, optional=True),
)
GRAPHS_NOTE = (
    f"graphs: the gain holds in CUDA graphs only, since an eager call takes the host about"
    f" {GPU_LAUNCH_US:g} us."
)
_CALL_NOTE = (
    f"A CPU's generated time includes {CPU_CALL_US:g} us for its call from Python. Any kernel that"
    " serves pays that, so the winner is chosen without it."
)
_NO_RIVAL_NOTE = "There is no speed-up where nothing was timed that you would otherwise call."


def _over_dense_text(row: Row) -> str | None:
    gain = row["over_dense"]
    return f"{'graphs ' * _beats_dense_in_graphs(row)}{gain:.2f}x" if gain else None


def _beats_dense_in_graphs(row: Row) -> bool:
    return needs_graphs(row["target"], row["latency_us"], row["over_dense"])


DENSE_COLUMNS = (
    Column("dense us", "dense_us", "{:.1f}", optional=True),
    Column("over dense", _over_dense_text, "{}", optional=True),
)


def fields(
    workload: Workload, device: Device, kernel_us: float | None, theirs: Sequence[Timed]
) -> Row:
    """Make a row's figures from one race. The speed-up is `vendor_us / generated_us`."""
    ours, rival, rival_us, speedup, graphs_only = Comparison.of(workload, device, kernel_us, theirs)
    dense_us = None
    if workload.sparsity != DENSE:
        dense_us = min((us for _, name, us in theirs if name == GemmBaseline.name), default=None)
    return {
        "target": device.target,
        "generated_us": ours and round(ours, 3),
        "vendor_us": rival_us and round(rival_us, 3),
        "rival": rival,
        "speedup": speedup and round(speedup, 4),
        "graphs_only": graphs_only,
        "call_us": call_us(device.target),
        "dense_us": dense_us,
        "over_dense": None,
    }


def comparison(row: Row) -> Comparison:
    """Rebuild the comparison from which `fields` made a row."""
    names = ("generated_us", "rival", "vendor_us", "speedup", "graphs_only")
    return Comparison(*(row[name] for name in names))


def add_dense(row: Row, twin: Row | None) -> None:
    """Give a sparse row the faster dense time: that of its own race, or its dense twin's."""
    times = [twin["latency_us"] + twin["call_us"], twin["vendor_us"]] if twin else []
    if dense_us := min(filter(None, [row["dense_us"], *times]), default=None):
        row["dense_us"] = round(dense_us, 3)
        # The time of an x that comes lifted leaves out the lifting.
        if not row["options"].get("lifted"):
            row["over_dense"] = over_dense(row, row["dense_us"])


def over_dense(row: Row, dense_us: float | None) -> float | None:
    """Return the speed-up of a sparse row's winner, counting the cost of its call."""
    sparse_us = row["latency_us"] + row["call_us"]
    return round(dense_us / sparse_us, 3) if dense_us and sparse_us else None


def notes(rows: Sequence[Row]) -> list[str]:
    """List what a reader of these rows must know of their figures."""
    ours = [row for row in rows if row["generated_us"]]
    return [
        *[GRAPHS_NOTE] * any(row["graphs_only"] or _beats_dense_in_graphs(row) for row in rows),
        *[_CALL_NOTE] * any(row["call_us"] for row in ours),
        *[_NO_RIVAL_NOTE] * any(not row["rival"] for row in ours),
    ]
