import pytest

from tests.helpers import H100, ROOT, finish, start
from tools.benchmark import contiguous, report, results
from tools.benchmark.suites import SUITES
from tuner.measure.operands import Operands
from tuner.ops import OPERATORS, get_operator
from tuner.schedules.device import find_device

pytestmark = pytest.mark.slow


def benchmark(folder, *arguments, status=0):
    flags = ("--folder", folder, "--output", folder, "--target", "cpu", "--trials", 2)
    return finish(start("-m", "tools.benchmark", *arguments, *flags), status)


def test_a_suite_is_tuned_measured_written_and_resumed(tmp_path):
    benchmark(tmp_path, "gemm-bf16", "--shape", "64x64x64")
    (first,) = results.read(tmp_path / "gemm-bf16.csv").values()
    assert (first.shape, first.vendor) == ("64x64x64", "torch")
    assert first.kernel.split()[0] in ("cpu.gemm", "cpu.panel_gemm")
    benchmark(tmp_path, "gemm-bf16", "--shape", "k=64", "--shape", "k=128")
    kept, added = results.read(tmp_path / "gemm-bf16.csv").values()
    assert (kept, added.shape) == (first, "128x128x128")
    page = (tmp_path / "gemm-bf16.md").read_text()
    assert "2 of the suite's 184 workloads" in page
    assert f"| All | 2 | {(kept.speedup * added.speedup) ** 0.5:.3f} |" in page
    assert (tmp_path / "gemm-bf16.png").read_bytes().startswith(b"\x89PNG")


def test_a_suite_without_a_rival_has_no_speed_ups(tmp_path):
    assert benchmark(tmp_path, "quantize-rows", "--shape", "1x2048").stdout == ""
    assert "| - | - | - | - |" in (tmp_path / "quantize-rows.md").read_text()
    assert results.read(tmp_path / "quantize-rows.csv")["1x2048"].vendor == ""


def test_a_sliding_pipeline_is_timed_whole(tmp_path, target, monkeypatch):
    if target == "cpu":  # compiling the peer takes half a minute there
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    flags = ("--shape", "64x2048x2048", "--target", target, "--trials", 2)
    flags += ("--folder", tmp_path, "--output", tmp_path)
    finish(start("-m", "tools.benchmark", "sliding-int8-6-8", *flags))
    (row,) = results.read(tmp_path / "sliding-int8-6-8.csv").values()
    assert row.vendor == {"cpu": "torch", "cuda": "cusparselt"}[target]
    assert min(row.generated_us, row.late_us, row.vendor_us) > 0


def test_a_selection_is_raced_against_the_usual_code(tmp_path, target, monkeypatch):
    if target == "cpu":
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    flags = ("--shape", "tokens=4", "--target", target, "--trials", 2)
    flags += ("--folder", tmp_path, "--output", tmp_path)
    finish(start("-m", "tools.benchmark", "gating", *flags))
    (row,) = results.read(tmp_path / "gating.csv").values()
    assert (row.shape, row.vendor.removesuffix(".compile")) == ("4x128x8", "torch")
    assert min(row.generated_us, row.late_us, row.vendor_us) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gemv"], "unknown suite 'gemv'"), (["gemm-bf16", "--shape", "m=3"], "no workload of that")],
)
def test_bad_input(tmp_path, arguments, message):
    assert message in benchmark(tmp_path, *arguments, status=2).stderr


@pytest.mark.parametrize("vendors", [("cublaslt", "torch"), ("torch",)])
def test_rows_without_a_real_peer_do_not_count(tmp_path, vendors):
    rows = [
        results.Result(f"{m}x8x8", H100.name, 1, 2, 30**m, vendor, 0.5, 0, "hopper.gemm")
        for m, vendor in enumerate(vendors, 1)
    ]
    report.write_page(tmp_path, "gemm-fp8-block", rows)
    report.write_plot(tmp_path, "gemm-fp8-block", rows)
    page = (tmp_path / "gemm-fp8-block.md").read_text()
    assert ("| All | 1 | 30.000 |" in page) == ("cublaslt" in vendors)
    assert all(f"| {row.shape} |" in page for row in rows)
    assert "| torch |" not in page


def test_every_operator_has_a_suite_of_its_defaults(tmp_path):
    for name in OPERATORS:
        for prefix in ("", "cpu-"):
            assert SUITES[f"{prefix}{name.replace('_', '-')}-defaults"].workloads()
    benchmark(tmp_path, "cpu-add-defaults", "--shape", "4096")
    assert results.read(tmp_path / "cpu-add-defaults.csv")["4096"].vendor == "torch"


def test_tables_and_plots_follow_from_the_csv_files_alone(tmp_path, db):
    folder = ROOT / "docs/benchmarks"
    flags = ("--report-only", "--folder", folder, "--output", tmp_path / "pages")
    finish(start("-m", "tools.benchmark", *flags, "--target", "cuda"))
    suites = {path.stem for path in folder.glob("*.csv")}
    assert {path.stem for path in tmp_path.glob("pages/*.md")} == suites
    assert {path.stem for path in tmp_path.glob("pages/*.png")} == suites - {"quantize-rows"}
    assert not db.exists()
    assert "no results of add" in benchmark(tmp_path, "add", "--report-only", status=2).stderr


def test_the_paged_side_does_the_contiguous_sides_work():
    op = get_operator("paged_attention")
    workload = op.workload((2, 6, 4, 2, 4, 128, 8), "fp32", {"causal": True, "q_starts": True})
    contiguous._fill_evenly(data := Operands(workload, find_device("cpu"), 0))
    given = op.named(workload, data.arguments[:-1])
    assert [*contiguous._contiguous(workload).shape.values()] == [2, 4, 2, 3, 32, 8]
    assert (given["q_starts"].tolist(), given["kv_lens"].tolist()) == ([0, 3, 6], [32, 32])
    assert op.reference(workload, data.arguments[:-1])[0].isfinite().all()


def test_the_gemm_suites_hold_every_layer_and_square():
    shapes = {tuple(w.shape.values()) for w in SUITES["gemm-fp8"].workloads()}
    assert len(shapes) == 16 * 11 + 9 - 1  # one layer is square
    assert {(1, 37888, 3584), (16384, 2048, 8192), (16384, 16384, 16384)} <= shapes
