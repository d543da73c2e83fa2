import torch

import tuner
from tests.ggml import model_tensors, vector, write_gguf
from tests.workloads.listed import of_model, sizes
from tuner.ops import stored_workload


def test_each_matrix_has_its_own_shape_and_format(tmp_path):
    path = write_gguf(tmp_path / "sha256-blob", model_tensors())
    workloads = of_model(path, rows=[4])
    assert sizes(workloads) == [(4, 16, 512), (4, 8, 512), (4, 5, 96), (4, 2, 512), (4, 3, 512)]
    assert [w.options.get("w_dtype", w.dtype) for w in workloads] == [
        "q4_k", "q6_k", "q8_0", "fp16", "bf16",
    ]  # fmt: skip
    assert sizes(of_model(path, "dequantize", dtypes=["q6_k"])) == [(8, 512)]


def test_what_can_be_tuned_is_and_the_rest_is_named(run, run_json, tmp_path, monkeypatch):
    tensors = {
        "q": (vector("bytes", "q4_0"), "q4_0"),
        "odd": (torch.zeros(2, 136).byte(), "iq4_xs"),
    }
    path = write_gguf(tmp_path / "model.gguf", tensors)
    flags = ("search", "--model", path, "--target", "cpu", "--m", 1, "--trials", 2)
    assert "the format IQ4_XS of odd is not supported" in run(*flags, status=1).err
    assert [row["options"] for row in run_json("db", "best")] == [{"w_dtype": "q4_0"}]
    for name, value in (("ON_MISS", "error"), ("BACKENDS", "tvm")):
        monkeypatch.setenv(f"TUNER_{name}", value)
    y = tuner.quant_gemv(vector("x"), tuner.load_gguf(path)["q"])
    torch.testing.assert_close(y, vector("dot", "q4_0"), rtol=0, atol=0.01 * float(y.std()))

    path.write_bytes(path.read_bytes()[:1000])
    assert "model.gguf is truncated" in run(*flags, status=2).err


def test_a_gpus_prefill_is_a_gemm_with_the_layers_bias(tmp_path, run_json):
    tensors = {"q.weight": (vector("bytes", "q4_0"), "q4_0"), "q.bias": (torch.zeros(16), "f32")}
    flags = ("search", "--model", write_gguf(tmp_path / "model.gguf", tensors), "--dry-run")

    def listed(*others):
        found = map(stored_workload, run_json(*flags, *others))
        return {own.shape["m"]: (own.op, own.dtype, "bias" in own.options) for own in found}

    on_gpu = listed("--target", "cuda")
    assert (on_gpu[4], on_gpu[16]) == (("quant_gemv", "bf16", False), ("gemm", "bf16", True))
    assert listed("--target", "cpu")[64] == ("quant_gemv", "fp32", False)
