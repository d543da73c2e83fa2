"""`tuner db best --model` and `tuner report --model`."""

import html
import re

import pytest

from tests.ggml import model_tensors, write_gguf
from tests.helpers import GEMM
from tests.records import store_race
from tests.workloads.listed import saved
from tests.workloads.test_models import LLAMA
from tuner.ops import get_operator

MODEL = ("--model", "llama3.2-1b")


@pytest.fixture(autouse=True)
def _winners(db):
    store_race(db, GEMM.workload((1, 8192, 2048), "bf16"), 12, 15)
    store_race(db, GEMM.workload((3000, 2048, 8192), "bf16"), 150, 180)
    store_race(db, GEMM.workload((1, 8192, 2048), "fp8"), 7, 9)
    store_race(db, GEMM.workload((1, 3072, 2048), "bf16"), 5, 6)  # an engine's qkv
    store_race(db, GEMM.workload((1, 1024, 2048), "bf16"), 3, 4)  # q, in one of two ranks
    store_race(db, get_operator("add").workload((2048,), "bf16"), 1, 2)


def test_best_keeps_what_the_model_calls_and_names_its_layers(run, run_json):
    def best(*flags):
        rows = run_json("db", "best", *MODEL, *flags)
        return [(row["shape"].get("m"), row["dtype"], *row["layers"]) for row in rows]

    gate_and_up = "mlp.gate_proj", "mlp.up_proj"
    assert best() == [(1, "bf16", *gate_and_up), (3000, "bf16", "mlp.down_proj")]
    assert best("--shape", "m=3000") == [(3000, "bf16", "mlp.down_proj")]
    assert best("--dtype", "fp8") == [(1, "fp8", *gate_and_up)]
    assert best("--layers", "qkv") == [(1, "bf16", "self_attn.qkv_proj")]
    assert best("--tp", 2) == [(1, "bf16", "self_attn.q_proj")]
    said = run("db", "best", *MODEL, "--layers", "down").err
    assert "2 of 12 workloads are tuned" in said


def test_a_quantised_model_keeps_its_other_calls_and_can_be_listed_for_vllm(db, run, run_json):
    store_race(db, GEMM.workload((1, 8192, 2048), "bf16", {"w_dtype": "int4"}), 4, 9)
    store_race(db, get_operator("rms_norm").workload((1, 2048), "bf16"), 1, 2)

    def best(*flags):
        return [row["latency_us"] for row in run_json("db", "best", *flags)]

    assert best("--dtype", "int4") == [4]
    assert best(*MODEL, "--dtype", "int4") == [4, 1]
    assert best(*MODEL, "--dtype", "fp8") == [7, 1]
    assert best(*MODEL, "--via", "vllm", "-op", "gemm") == [5, 150]
    assert "are tuned via vllm" in run("db", "best", *MODEL, "--via", "vLLM").err


def test_a_sparse_winner_is_compared_with_the_shipped_dense_one(db, run_json, monkeypatch):
    monkeypatch.delenv("TUNER_TABLES")
    store_race(db, GEMM.workload((64, 3584, 3584), "bf16", {}, "2:4"), 4, 9)
    asked = "db", "best", "--device", "h100", "--shape", "64x3584x3584", "-op", "gemm"
    every = run_json(*asked, "--sparsity", "dense", "--dtype", "bf16")
    (dense,) = (row for row in every if not row["options"])
    (sparse,) = run_json(*asked, "--sparsity", "2:4")
    assert sparse["dense_us"] == dense["latency_us"]


def test_a_mistyped_device_is_told_the_known_ones(run, monkeypatch):
    monkeypatch.delenv("TUNER_TABLES")
    asked, known = ("--device", "h2000", "--shape", "1x8x8"), "; NVIDIA H200"
    assert known in run("db", "best", *asked).err
    assert known in run("explain", "-op", "gemm", *asked, status=2).err
    assert known not in run("db", "best", "--device", "h100", "--shape", "1x8x8").err


def pictures(path):
    """The cells of each picture's rows, by its caption and by their layers."""
    section = path.read_text().split("<section>")[1]
    return {
        html.unescape(re.match("<figcaption>(.*?)<", figure)[1]).split(" \N{MIDDLE DOT} ", 1)[1]: {
            layer: [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?>(.*?)</td>", cells)]
            for layer, cells in re.findall("<tr.*?><th.*?>(.*?)</th>(.*?)</tr>", figure)
        }
        for figure in re.split("<figure.*?>", section)[1:]
    }


def test_the_report_opens_with_each_layers_time(run, tmp_path):
    run("report", *MODEL, "-o", page := tmp_path / "report.html")
    decode, _, prefill = pictures(page).values()
    # An H100 reads the 32 MiB of a gate in 10 us, and the model has 16 of them.
    assert decode["mlp.gate_proj"] == ["gemm", "16", "", "192", "240", "160", "50%"]
    assert decode["lm_head"] == ["gemm", "1", "", "not tuned", "-", "157", ""]
    assert decode["the 2 of 13 that are tuned"][:3] == ["32", "", "384"]
    assert prefill["mlp.down_proj"][3] == f"~{16 * 150 * 2048 / 3000:,.0f}"


def test_an_untuned_model_is_drawn_and_its_name_stays_text(run, tmp_path):
    (folder := tmp_path / "<img src=x>").mkdir()
    page = tmp_path / "report.html"
    run("report", "--model", saved(folder, LLAMA), "--m", 64, "-o", page)
    ((caption, rows),) = pictures(page).items()
    assert caption == f"{folder} \N{MIDDLE DOT} a prefill of 64 tokens"
    assert {cells[3] for layer, cells in rows.items() if layer != "layer"} == {"not tuned"}
    assert "<img" not in page.read_text()


def test_a_gguf_file_narrows_the_listing(run_json, db, tmp_path):
    store_race(db, GEMM.workload((4, 2, 512), "fp16"), 2, 3)
    path = write_gguf(tmp_path / "model.gguf", model_tensors())
    assert [row["dtype"] for row in run_json("db", "best", "--model", path)] == ["fp16"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("db", "best", "--model", "lama"), "the model 'lama' is no file"),
        (("db", "best", "--model", "lama", "--device", "absent"), "the model 'lama' is no file"),
        (("db", "best", "--tp", 2), "are for --model"),
        (("db", "best", "--model", "model.gguf", "--via", "vllm"), "not a GGUF file"),
        (("report", "--m", 4), "--m is for --model"),
        (("report", *MODEL, "--target", "cpu"), "`tuner search --model llama3.2-1b` makes some"),
    ],
)
def test_bad_input(run, words, message):
    assert message in run(*words, status=2).err
