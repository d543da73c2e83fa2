"""A suite's page and plot, from its results."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from tools.benchmark.results import Result
from tools.benchmark.suites import SUITES
from tuner.ops import get_operator

_FEW_ROWS = 128
_COLOURS = 32


def _first_size(name: str) -> str:
    size = get_operator(SUITES[name].op).size_names[0]
    return size.upper() if len(size) == 1 else size


def with_a_peer(name: str, results: Sequence[Result]) -> list[Result]:
    return [r for r in results if r.vendor and SUITES[name].peer in (None, r.vendor)]


def summary(name: str, results: Sequence[Result]) -> str:
    """Tabulate the speed-ups over the fastest vendor kernel, in Markdown."""
    results = with_a_peer(name, results)
    few = [result for result in results if result.sizes[0] <= _FEW_ROWS]
    few = [] if few == results else few
    lines = [
        "| Workloads | Count | Geometric mean | Lowest | Slower | Without early start | Lowest |",
        "|---|---:|---:|---:|---:|---:|---:|",
    ]
    for label, group in (("All", results), (f"{_first_size(name)} ≤ {_FEW_ROWS}", few)):
        if group:
            early, late = [r.speedup for r in group], [r.late_speedup for r in group]
            lines.append(
                f"| {label} | {len(group)} | {geometric_mean(early):.3f} | {min(early):.3f}"
                f" | {sum(ratio < 1 for ratio in early)}"
                f" | {geometric_mean(late):.3f} | {min(late):.3f} |"
            )
    return "\n".join(lines)


def write(folder: Path, name: str, results: Sequence[Result]) -> None:
    """Write a suite's page, and its plot if it has a rival."""
    folder.mkdir(parents=True, exist_ok=True)
    if results:
        write_page(folder, name, results)
    if with_a_peer(name, results):
        write_plot(folder, name, results)
        print(f"{name}\n{summary(name, results)}")


def write_page(folder: Path, name: str, results: Sequence[Result]) -> None:
    suite = SUITES[name]
    total = len(suite.workloads())
    rivalled = with_a_peer(name, results)

    def versus(r: Result) -> str:
        if r not in rivalled:
            return "- | - | - | -"
        return f"{r.vendor_us:.1f} | {r.vendor} | {r.speedup:.2f} | {r.late_speedup:.2f}"

    rows = [
        f"| {r.shape} | {r.generated_us:.1f} | {versus(r)}"
        f" | {f'{r.roofline:.0%}' if r.roofline else '-'} | {r.kernel.split()[0]} |"
        for r in sorted(results, key=lambda result: result.sizes)
    ]
    picture = f"![Speed-up over the fastest vendor kernel, by {_first_size(name)}]({name}.png)\n"
    lines = [
        f"# {name}\n",
        f"{len(results)} of the suite's {total} workloads, on {results[0].device}, by"
        f" `python -m tools.benchmark {name}`. {name}.csv has the configs.\n",
        *([f"{suite.note}\n"] if suite.note else []),
        *([f"{summary(name, results)}\n", picture] if rivalled else []),
        "| Shape | Generated µs | Vendor µs | Vendor | Speed-up | Without early start"
        " | Of roofline | Template |",
        "|---|---:|---:|---|---:|---:|---:|---|",
        *rows,
    ]
    (folder / f"{name}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_plot(folder: Path, name: str, results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure
    from PIL import Image

    device, results = results[0].device, with_a_peer(name, results)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    speed, roofline = figure.subplots(1, 2)
    rows = [result.sizes[0] for result in results]
    speed.axhline(1, color="grey", linewidth=1)
    speed.plot(rows, [r.speedup for r in results], "o", markersize=4, label="as tuned")
    speed.plot(rows, [r.late_speedup for r in results], "x", markersize=4, label="no early start")
    speed.set(ylabel="speed-up over the vendor", title=name)
    roofline.plot(rows, [r.roofline for r in results], "o", markersize=4, label="generated")
    vendors = [result.roofline / result.speedup for result in results]
    roofline.plot(rows, vendors, "+", color="green", label="vendor")
    roofline.set(ylabel="share of the roofline", title=device)
    roofline.set_ylim(0, max([1, *(result.roofline * 1.03 for result in results)]))
    for axes in (speed, roofline):
        axes.set_xlim(0.7 * min(rows, default=1), 1.4 * max(rows, default=1))
        axes.set_xscale("log", base=2)
        axes.set_xlabel(_first_size(name))
        axes.legend()
    path = folder / f"{name}.png"
    figure.savefig(path, dpi=80)
    with Image.open(path) as drawn:  # a palette makes it a quarter of the size
        small = drawn.convert("RGB").quantize(_COLOURS, Image.Quantize.FASTOCTREE)
    small.save(path, optimize=True)
