"""`tuner.gemm` on sparse weights, by generated kernels and by torch."""

import copy
import weakref

import pytest
import torch
from torch import bfloat16, float4_e2m1fn_x2 as fp4, float8_e4m3fn as fp8, int8

import tuner
from tests.helpers import assert_linear, operands, same_bits, values_of
from tests.runtime.test_quantized import assert_near
from tests.runtime.unpacking import Unpacking
from tuner.ops.core.dtypes import find_dtype
from tuner.ops.quantize_rows.options import QuantizeSpec
from tuner.ops.quantize_rows.reference import quantized
from tuner.ops.weights.packed import Derivation
from tuner.ops.weights.sparse.patterns import PATTERNS, lift
from tuner.schedules import TEMPLATES

M, N, K = 40, 272, 384
served = pytest.mark.usefixtures("backend")


def pruned(m, n, k, pattern, device, bias=False):
    x, w, *rest = operands(m, n, k, bfloat16, device, bias)
    return x, tuner.sparsify(w, pattern, prune=True), *rest


@served
@pytest.mark.parametrize("pattern", ["2:4", "4:6"])
def test_it_is_the_dense_product(target, pattern, request):
    x, w, bias = pruned(M, N, K, pattern, target, bias=True)
    wide = torch.cat([x, x], 1)
    # torch's own bf16 product on a GPU rounds more coarsely than our kernels may.
    coarse = target == "cuda" and request.node.callspec.params["backend"] == "torch"
    for given in (x, x.view(2, 20, K), wide[:, 1 : K + 1], x.T.contiguous().T):
        y = tuner.gemm(given, w, bias)
        assert y.is_contiguous()
        assert_near(y, given.double() @ w.to_dense().double().T + bias, bfloat16)
        if not coarse:
            assert_linear(y, given, w.to_dense(), bias)
    assert tuner.gemm(x[:0], w, bias).shape == (0, N)
    out = torch.empty(M, N, dtype=bfloat16, device=target)
    assert tuner.gemm(x, w, bias, out=out) is out
    kernel = tuner.load("gemm", (M, N, K), "bf16", sparsity=pattern, device=target, bias=True)
    assert_linear(kernel(x[:33], w, bias), x[:33], w.to_dense(), bias)
    assert w.nbytes == w.data.nbytes


@served
@pytest.mark.parametrize(("dtype", "pattern"), [(int8, "2_inf"), (fp4, "14:16")])
def test_lifting_while_quantising_gives_the_same_product(target, dtype, pattern):
    x, w = operands(M, N, K, bfloat16, target)
    spec = QuantizeSpec("bf16", find_dtype(dtype), 0, "computed", "none")
    (codes, w_scale), (plain, x_scale) = (quantized(t.float(), spec, None) for t in (w, x))
    w = tuner.sparsify(codes, pattern, prune=True)
    lifted, same_scale = tuner.quantize_rows(x, dtype, lift=pattern)
    assert same_bits(lifted, lift(plain, PATTERNS[pattern]))
    assert torch.equal(x_scale, same_scale)
    expected = (values_of(plain) * x_scale) @ (values_of(w.to_dense()) * w_scale).T
    for given in (plain, lifted):
        y = tuner.gemm(given, w, x_scale=x_scale, w_scale=w_scale, lifted=given is lifted)
        assert_near(y, expected, bfloat16)


def test_arguments_must_match_the_weight():
    x, w = pruned(3, 8, 64, "6:8", "cpu")
    with pytest.raises(ValueError, match=r"\[\.\.\., 64\] .* or \[\.\.\., 128\] with lifted=True"):
        tuner.gemm(x.repeat(1, 2), w)
    with pytest.raises(ValueError, match=r"\[\.\.\., 128\] .* once lifted for 6:8"):
        tuner.gemm(x, w, lifted=True)
    with pytest.raises(TypeError, match=r"w has dtype torch.bfloat16; it must match x"):
        tuner.gemm(x.half(), w)
    with pytest.raises(TypeError, match=r"x must be a torch.Tensor, not SparseWeight"):
        tuner.gemm(w, w)
    with pytest.raises(ValueError, match="w is on meta"):
        tuner.gemm(x, w.to("meta"))
    with pytest.raises(ValueError, match="either group_size or lift"):
        tuner.quantize_rows(x, fp8, group_size=32, lift="6:8")


def test_a_miss_names_its_pattern_and_gradients_flow():
    x, w = pruned(3, 8, 64, "2_6", "cpu")
    with pytest.warns(tuner.MissWarning, match="--dtype bf16 --sparsity 4:6"):
        tuner.gemm(x, w)
    tuner.gemm(x.requires_grad_(), w).sum().backward()
    torch.testing.assert_close(x.grad[0], w.to_dense().sum(0))


def test_a_weight_keeps_one_derived_layout_and_never_saves_it():
    _, w = pruned(1, 8, 64, "2:4", "cpu")
    for copies in (2, 3):
        layout = Derivation(f"{copies}", lambda data, copies=copies: data.repeat(copies, 1, 1))
        assert w.derived(layout) is w.derived(layout)
        assert w.nbytes == (1 + copies) * w.data.nbytes
    assert type(w).around(w.data, w.packing).derived(layout) is w.derived(layout)
    assert w.state_dict().keys() == {"header", "data"}
    saved = {name: tensor.clone() for name, tensor in w.state_dict().items()}
    assert tuner.SparseWeight.from_state_dict(saved).nbytes == w.data.nbytes
    assert copy.deepcopy(w).nbytes == w.data.nbytes
    derived = weakref.ref(w.derived(layout))
    del w
    assert derived() is None


def test_a_vendor_with_its_own_layout_is_searched_and_served(monkeypatch):
    monkeypatch.setitem(TEMPLATES, Unpacking.name, Unpacking())
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    x, w, bias = pruned(M, N, K, "6:8", "cpu", bias=True)
    with tuner.autotune(trials=2, backends=[Unpacking.backend]):
        assert_linear(tuner.gemm(x, w, bias), x, w.to_dense(), bias)
    assert w.nbytes == w.data.nbytes + w.to_dense().nbytes
    _, other, _ = pruned(M, N, K, "6:8", "cpu", bias=True)
    assert_linear(tuner.gemm(x[:33], other, bias), x[:33], other.to_dense(), bias)


@pytest.mark.parametrize(
    ("target", "name"),
    [("cpu", "unpacking"), pytest.param("cuda", "cusparselt", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_vendors_copy_follows_every_write_to_the_weight(target, name, mode, monkeypatch):
    monkeypatch.setitem(TEMPLATES, Unpacking.name, Unpacking())
    monkeypatch.setenv("TUNER_ON_MISS", "error")

    def overwrite(tensors, write):
        other = pruned(M, N, K, "2:4", target, bias=True)[1]
        write(tensors["data"], other.state_dict()["data"])
        return other.to_dense()

    def assert_served(dense, from_copy):
        assert_linear(tuner.gemm(x, w, bias), x, dense, bias)
        assert (w.nbytes > w.data.nbytes) == from_copy

    with mode(), tuner.autotune(trials=1, backends=[name]):
        x, w, bias = pruned(M, N, K, "2:4", target, bias=True)
        assert_served(w.to_dense(), True)
        assert_served(overwrite({"data": w.data}, torch.Tensor.copy_), True)
        for write in (torch.Tensor.copy_, lambda ours, theirs: ours.data.copy_(theirs)):
            assert_served(overwrite(w.state_dict(), write), True)
        held = w.state_dict()
        for _ in range(2):
            assert_served(overwrite(held, write), False)
        w = tuner.SparseWeight.from_state_dict(held)
        for _ in range(2):
            assert_served(overwrite(held, write), False)


def test_search_and_the_pivot_table(run, run_json, target):
    asked = ("-op", "gemm", "--shape", "16x128x256", "--dtype", "bf16", "--target", target)
    run("search", *asked, "--sparsity", "2_8", "--trials", 2)
    assert run_json("db", "best", "--pivot", "sparsity")[0]["dense_us"] > 0
    dense, sparse = sorted(
        run_json("search", *asked, "--sparsity", "dense,6:8", "--trials", 2),
        key=lambda row: row["sparsity"] != "dense",
    )
    (row,) = run_json("db", "best", "--pivot", "sparsity", "--sparsity", "2_8")
    assert (row["dense_us"], row["6:8"]) == (sparse["dense_us"], sparse["over_dense"])
    assert row["dense_us"] <= dense["vendor_us"]
    assert row["vendor_wins"] == ["6:8"] * (sparse["backend"] != "tvm")
    table = run("db", "best", "--pivot", "sparsity").out
    assert f"{row['6:8']:.2f}x" in table
    assert ("loss" in table) == (row["6:8"] < 1)
    assert "2:8 is not 2_8" in run("search", *asked, "--sparsity", "2:8", status=2).err


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tvm", "cusparselt"])
def test_graphs_replay_with_new_activations_and_weights(name, monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "error")
    x, w, bias = pruned(M, N, K, "6:8", "cuda", bias=True)
    with tuner.autotune(trials=2, backends=[name]):
        assert_linear(tuner.gemm(x, w, bias), x, w.to_dense(), bias)
    assert (w.nbytes > w.data.nbytes) == (name == "cusparselt")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tuner.gemm(x, w, bias)
    x.normal_()
    w.state_dict()["data"].copy_(pruned(M, N, K, "6:8", "cuda", bias=True)[1].data)
    graph.replay()
    assert_linear(y, x, w.to_dense(), bias)
