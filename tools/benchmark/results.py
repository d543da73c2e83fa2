"""A suite's results: a CSV file with a row for each workload."""

import csv
import io
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from tuner.database.exchange import replacing
from tuner.ops import Workload
from tuner.ops.core.workload import format_pairs, format_shape
from tuner.reports.roofline import DATA_SHEETS, Roofline
from tuner.reports.tables.formats import Row

LATE = {"early_start": "false"}  # the knobs behind `late_us`
RACE_S = 0.2


@dataclass(frozen=True)
class Result:
    shape: str
    device: str
    generated_us: float
    late_us: float  # the same config without programmatic dependent launch
    vendor_us: float
    vendor: str  # empty, with no time, where there is only our own fallback
    roofline: float  # the share of it that the generated kernel reaches; 0 where that is unknown
    scratch_bytes: int
    kernel: str

    @classmethod
    def of(cls, workload: Workload, row: Row) -> "Result":
        times = [row[name] or 0.0 for name in ("generated_us", "late_us", "vendor_us")]
        peaks = DATA_SHEETS.get(row["device"])
        share = round(Roofline.of(workload, peaks).floor_us / times[0], 3) if peaks else 0
        kernel = f"{row['template']} {format_pairs(row['config'])}"
        return cls(
            format_shape(workload.shape), row["device"], times[0], times[1], times[2],
            row["vendor"] or "", share, row["scratch_bytes"], kernel,
        )  # fmt: skip

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape.split("x")))

    @property
    def speedup(self) -> float:
        return self.vendor_us / self.generated_us

    @property
    def late_speedup(self) -> float:
        return self.vendor_us / self.late_us


def read(path: Path) -> dict[str, Result]:
    """Read the results by shape. A missing file has none."""
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    try:
        typed = ([f.type(row[f.name]) for f in fields(Result)] for row in rows)  # type: ignore[operator]
        return {values[0]: Result(*values) for values in typed}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a table of results ({error}); move it away") from error


def write(path: Path, results: dict[str, Result]) -> None:
    with replacing(path) as raw, io.TextIOWrapper(raw, "utf-8", newline="") as file:
        writer = csv.DictWriter(file, [f.name for f in fields(Result)], lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(asdict, sorted(results.values(), key=lambda result: result.sizes)))
