"""Workloads from presets and config.json files, as the flags choose them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.helpers import cli, cli_json, script
from tests.workloads.listed import of_model, request, saved, sizes
from tuner.ops import get_operator
from tuner.runtime.lookup import nearest
from tuner.workloads.entries import Request
from tuner.workloads.listing import list_workloads
from tuner.workloads.models.presets import PRESETS

SMALL = {
    "hidden_size": 96, "intermediate_size": 176, "num_attention_heads": 6, "num_key_value_heads": 2,
    "num_hidden_layers": 2, "vocab_size": 1000, "pad_token_id": 0,
}  # fmt: skip
LLAMA = {"model_type": "llama", **SMALL}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FUSED = ["qkv", "o", "gate_up", "down"]


def test_the_published_sweep_is_one_command():
    models = ",".join(PRESETS)
    rows = cli_json(
        *("search", "-op", "gemm", "--model", models, "--layers", "qkv,o,gate_up,down"),
        *("--m", "64,128,256,512,1024,2048,4096,8192,16384", "--dtype", "fp8,int8", "--dry-run"),
        *("--sparsity", "dense,2:4,4:6,6:8,8:10,10:12,12:14,14:16,2_inf", "--target", "cuda"),
    )
    assert len(rows) == len({json.dumps(row) for row in rows}) == 2592


def test_a_presets_layers():
    workloads = of_model("Qwen2.5-7B-INT8", "gemm", layers=FUSED)
    assert sizes(workloads) == [
        (8, 4608, 3584),
        (8, 3584, 3584),
        (8, 37888, 3584),
        (8, 3584, 18944),
    ]
    assert ["bias" in workload.options for workload in workloads] == [True, False, False, False]
    assert {workload.dtype for workload in workloads} == {"int8"}
    rows = {w.shape["m"] for w in of_model("llama3.2-1b", "gemm", rows=())}
    assert rows == {1, 4, 16, *(2**power for power in range(6, 15))}


@pytest.mark.parametrize(("tp", "qkv"), [(2, (16 + 8) * 64), (16, (2 + 2) * 64)])
def test_a_rank_has_its_share_and_at_least_one_key_head(tp, qkv):
    assert sizes(of_model("llama3.2-1b", layers=[*FUSED, "lm_head"], tp=tp)) == [
        (8, qkv, 2048), (8, 2048, 2048 // tp), (8, 16384 // tp, 2048), (8, 2048, 8192 // tp),
        (8, 128256 // tp, 2048),
    ]  # fmt: skip


def test_a_cpus_sizes_are_smaller():
    listed = list_workloads(Request("cpu", via=["patch"]), model_names=["llama3.2-1b"])
    assert {w.shape["m"] for w in listed if w.op == "gemm"} == {1, 4, 16, 64, 256}
    assert max(w.shape["keys"] for w in listed if w.op == "attention") == 1024
    assert sizes(list_workloads(Request("cpu"), square=True))[-1] == (2048,) * 3


def test_it_lists_what_the_model_calls_and_an_engines_forms_on_request(tmp_path):
    config = {**SMALL, **EXPERTS, "model_type": "qwen3_moe", "head_dim": 32, "dtype": "float16"}
    folder = saved(tmp_path, config | {"norm_topk_prob": True})
    workloads = of_model(folder, rows=[64])
    by_op = {w.op: sizes(other for other in workloads if other.op == w.op) for w in workloads}
    assert {w.dtype for w in workloads} == {"fp16"}
    assert by_op == {
        "gemm": [(64, 192, 96), (64, 64, 96), (64, 96, 192), (64, 4, 96), (64, 1000, 96)],
        "topk_gating": [(64, 4, 2)],
        "moe": [(64, 4, 2, 96, 40)],
        "rms_norm": [(64, 96), (64 * 6, 32), (64 * 2, 32)],
        "attention": [(b, 6, 2, 64 // b, 64 // b, 32) for b in (1, 4, 16)] * 2,
    }
    assert list(map(str, of_model(folder, "add", "topk_gating", "swiglu", rows=[64]))) == [
        "add 6144 fp16", "topk_gating 64x4x2 fp16 renormalize=true", "swiglu 32x40 fp16",
    ]  # fmt: skip
    for flags in ({}, {"dtypes": ["fp8"]}):  # an expert sees half of the tokens
        asked = of_model(folder, "gemm", rows=[64], **flags)
        assert {(32, 80, 96), (32, 96, 40)} < {*sizes(asked)}
    named = of_model(folder, layers=["qkv", "router", "up"], rows=[64])
    assert sizes(named) == [(64, 320, 96), (64, 4, 96), (32, 40, 96)]


def test_a_converted_models_head_and_routers_stay_floats(tmp_path):
    folder = saved(tmp_path, {**SMALL, **EXPERTS, "model_type": "qwen3_moe"})
    listed = of_model(folder, dtypes=["fp8"], sparsities=["dense"])
    assert [w.shape["n"] for w in listed if (w.op, w.dtype) == ("gemm", "bf16")] == [4, 1000]
    assert [w.options for w in listed if w.op == "moe"] == [{"w_dtype": "fp8", "w_scale": "row"}]
    assert of_model(folder, dtypes=["fp8"], layers=["lm_head"])[0].dtype == "fp8"


def test_llama_4s_experts_are_listed_as_its_patched_block_calls_them(tmp_path):
    config = {**SMALL, "model_type": "llama4_text", "num_local_experts": 4, "head_dim": 32}
    folder = saved(tmp_path, config | {"intermediate_size": 40, "num_experts_per_tok": 2})
    (moe,) = of_model(folder, "moe", rows=[64])
    assert (*moe.shape.values(), moe.options) == (128, 4, 1, 96, 40, {"transposed": True})
    assert (64, 4, 96) in sizes(of_model(folder, layers=["router"], rows=[64]))
    assert (32, 96, 40) in sizes(of_model(folder, layers=["down"], rows=[64]))
    assert "topk_gating 64x4x2 bf16 scoring=sigmoid" in map(str, of_model(folder, rows=[64]))


def test_experts_that_patch_leaves_as_floats_are_listed_so(tmp_path):
    folder = saved(tmp_path, {**SMALL, "model_type": "mixtral", "num_local_experts": 4})
    (floats,) = of_model(folder, "moe", rows=[64])
    assert floats in of_model(folder, rows=[64], dtypes=["q8_0"])


@pytest.mark.slow
def test_a_few_paged_workloads_serve_every_batch():
    op = get_operator("paged_attention")
    listed = list_workloads(Request("cuda", [op]), model_names=["llama3.2-1b"])
    mixed = [own.shape for own in listed if own.options]
    assert len(listed) <= 9 and len(mixed) == len(listed) - 2
    for batch, tokens in ((1, 1), (3, 700), (17, 17), (200, 8192), (256, 256)):
        options = {"causal": True, "q_starts": True}
        assert nearest(op.workload((batch, tokens, 32, 8, 9, 2**20, 64), "bf16", options), mixed)


def test_a_router_that_patch_skips_is_listed_on_request(tmp_path):
    config = {**SMALL, "model_type": "ernie4_5_moe", "moe_num_experts": 4, "moe_k": 2}
    folder = saved(tmp_path, config)
    assert "topk_gating" not in {workload.op for workload in of_model(folder, rows=[64])}
    assert sizes(of_model(folder, "topk_gating", rows=[64])) == [(64, 4, 2)]
    assert sizes(of_model(folder, layers=["router"], rows=[64])) == [(64, 4, 96)]


def test_a_rank_of_a_model_with_fused_layers(tmp_path):
    folder = saved(tmp_path, {**SMALL, "model_type": "phi3"})
    listed = of_model(folder, layers=["qkv", "q", "k", "gate_up", "gate", "o"], tp=2)
    assert [n for _, n, _ in sizes(listed)] == [80, 48, 16, 176, 88, 96]


def test_a_rank_keeps_the_size_of_its_heads(tmp_path):
    text = SMALL | {"hidden_size": 768, "num_key_value_heads": 1}
    config = {"model_type": "qwen2_vl", **text, "vision_config": {"depth": 1}}
    listed = sizes(of_model(saved(tmp_path, config), tp=2))
    assert listed[:3] == [(8, 384, 768), (8, 128, 768), (8, 768, 384)]
    assert (1, 3, 1, 8, 8, 128) in listed


@pytest.mark.parametrize(("name", "ops"), [("silu", ["swiglu"]), ("gelu", ["gelu"]), ("relu2", [])])
@pytest.mark.slow
def test_an_activation_is_listed_only_if_patch_takes_it(tmp_path, name, ops):
    asked, folder = request(), saved(tmp_path, LLAMA | {"hidden_act": name})
    workloads = list_workloads(asked, model_names=[str(folder)])
    assert [w.op for w in workloads if w.op in ("swiglu", "gelu")] == ops
    assert any("no plain gated MLP" in note for note in asked.notes) == (not ops)


@pytest.mark.parametrize("batch", [1, 2, 3, 8, 9, 32])
def test_attention_is_listed_near_every_prefill_and_decode_step_in_the_stated_range(batch):
    listed = of_model("llama3.2-1b", "attention", rows=[])
    padded = [workload for workload in listed if "kv_starts" in workload.options]
    plain = [workload for workload in listed if workload.options == {"causal": True}]
    lengths = [
        length for power in range(1, 16) for length in (2**power, 2**power - 1, 2**power // 2 + 1)
    ]
    calls = [(padded, 1, keys) for keys in lengths]
    calls += [(kind, n, n) for kind in (padded, plain) for n in lengths if 1 < n <= 16384 // batch]
    for kind, queries, keys in calls:
        asked = kind[0].resized({"batch": batch, "queries": queries, "keys": keys})
        assert nearest(asked, [workload.shape for workload in kind]), str(asked)


def test_a_nested_config_gets_its_classs_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
    folder = saved(tmp_path, {"model_type": "gemma3", "text_config": text})
    alone = [w for w in of_model(folder, "attention", rows=[64]) if w.shape["batch"] == 1]
    assert sizes(alone) == [(1, 8, 4, 64, 64, 256)] * 3
    assert [workload.options.get("window") for workload in alone] == [1024, None, None]


def test_only_presets_need_no_transformers(tmp_path):
    done = script(
        f"""
        import sys
        sys.modules["transformers"] = None
        from tuner.cli.main import main
        flags = ["search", "--dry-run", "--target", "cuda", "--tp", "2", "--via=patch", "--model"]
        assert main([*flags, "qwen2.5-7b"]) == 0
        assert main([*flags, {str(saved(tmp_path, LLAMA))!r}]) == 2
        """
    )
    assert "16384x9472x3584" in done.stdout
    assert "only transformers can say what it calls; pip install" in done.stderr


def w8a8(kind, w, x, **rest):
    sides = {"weights": w, "input_activations": x}
    group = {name: {"num_bits": 8, "type": kind, **side} for name, side in sides.items()}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **rest}


@pytest.mark.parametrize(
    ("quantization", "product", "making"),
    [
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            ("fp8", "dense", {"x_scale": "block", "w_scale": "block"}),
            {"group_size": 128},
        ),
        (
            {"quant_method": "fp8", "activation_scheme": "static"},
            ("fp8", "dense", {"x_scale": "tensor", "w_scale": "tensor"}),
            {"scale": "tensor"},
        ),
        (
            {"quant_algo": "FP8", "exclude_modules": ["lm_*"]},
            ("fp8", "dense", {"x_scale": "tensor", "w_scale": "tensor"}),
            {"scale": "tensor"},
        ),
        (
            w8a8(
                "int",
                {"strategy": "channel"},
                {"strategy": "token", "dynamic": True},
                ignore=["re:.*lm_head"],
                sparsity_config={"sparsity_structure": "2:4"},
            ),
            ("int8", "2:4", {}),
            {"out_dtype": "int8"},
        ),
    ],
)
def test_the_checkpoints_quantisation_is_honoured(tmp_path, quantization, product, making):
    path = saved(tmp_path, LLAMA | {"quantization_config": quantization})
    down, rows, head = of_model(path, "gemm", "quantize_rows", layers=["down", "lm_head"])
    assert (down.dtype, down.sparsity, down.options) == product
    assert (rows.op, *sizes([rows]), rows.options) == ("quantize_rows", (8, 176), making)
    assert (head.dtype, head.sparsity, head.options) == ("bf16", "dense", {})


def test_each_layer_has_the_scheme_of_its_nearest_target_and_its_own_pattern(tmp_path):
    def group(kind, *targets):
        (own,) = w8a8(kind, {"strategy": "channel"}, {"strategy": "token"})[
            "config_groups"
        ].values()
        return own | {"targets": targets}

    groups = {
        "rest": group("float", "Linear", "model.layers.1.mlp.down_proj"),
        "mlp": group("int", "re:.*mlp"),
        "table": {"targets": ["Embedding"], "weights": {"num_bits": 4}},
    }
    sparse = {"sparsity_structure": "2:4", "targets": ["re:model"], "ignore": ["re:.*up_proj"]}
    given = {"config_groups": groups, "sparsity_config": sparse, "ignore": ["re:.*o_proj"]}

    def schemes(**changes):
        stored = {"quant_method": "compressed-tensors"} | given | changes
        path = saved(tmp_path, LLAMA | {"quantization_config": stored})
        found = of_model(path, "gemm", layers=["k", "o", "up", "down", "lm_head"])
        return [f"{w.dtype} {w.sparsity}" for w in found]

    assert schemes() == ["fp8 2:4", "bf16 2:4", "int8 dense", "int8 2:4", "fp8 2:4", "fp8 dense"]
    assert schemes(config_groups={"mlp": groups["mlp"]}, sparsity_config=None) == [
        *["bf16 dense"] * 2, *["int8 dense"] * 2, "bf16 dense",
    ]  # fmt: skip


def test_a_sparse_checkpoint_in_fp32_is_listed_in_bf16(tmp_path):
    sparse = {"sparsity_structure": "2:4", "ignore": ["lm_head"], "targets": ["Linear"]}
    stored = {"quant_method": "compressed-tensors", "sparsity_config": sparse}
    path = saved(tmp_path, LLAMA | {"torch_dtype": "float32", "quantization_config": stored})
    found = of_model(path, layers=["down", "lm_head"])
    assert [(w.dtype, w.sparsity) for w in found] == [("bf16", "2:4"), ("bf16", "dense")]


def test_a_quantisation_beside_the_config_may_skip_some_depths(tmp_path):
    stored = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["model.layers.0.*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(stored))
    assert [w.dtype for w in of_model(saved(tmp_path, LLAMA), layers=["qkv"])] == ["bf16", "fp8"]


@pytest.mark.parametrize(
    ("stored", "dtype", "options"),
    [
        ({"quant_method": "awq", "bits": 4}, "fp16", {"w_dtype": "int4", "zero_points": True}),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, "fp16", {"group_size": 32}),
        ({"quant_method": "mxfp4"}, "bf16", {"w_dtype": "mxfp4", "group_size": 32}),
    ],
)
def test_weight_only_schemes_are_listed(tmp_path, stored, dtype, options):
    stored = stored | {"modules_to_not_convert": ["model.layers.*.self_attn"]}
    path = saved(tmp_path, LLAMA | {"torch_dtype": "float16", "quantization_config": stored})
    o, down = of_model(path, "gemm", "quantize_rows", layers=["o", "down"])
    assert (o.dtype, o.options) == (dtype, {})
    assert (down.dtype, down.options) == (dtype, {"w_dtype": "int8"} | options)


def test_a_quantisation_without_kernels_needs_a_dtype(tmp_path):
    path = saved(tmp_path, LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 3}})
    with pytest.raises(ValueError, match=r"no kernels .*awq with 3 bits.*give --dtype"):
        of_model(path)
    assert {w.dtype for w in of_model(path, dtypes=["fp16"])} == {"fp16"}


def test_a_layer_that_no_block_divides_is_refused_alone():
    asked = request("quant_gemv", dtypes=["q4_k"], layers=["gate_up", "down"], tp=4)
    assert sizes(list_workloads(asked, model_names=["qwen2.5-7b"])) == [(8, 9472, 3584)]
    assert "layer down, K is 4736" in asked.refusals[0]


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (SMALL, {}, "has no model_type"),
        ([LLAMA], {}, "must hold one JSON object"),
        (LLAMA | {"hidden_size": "96"}, {}, "cannot build it: .*hidden_size.*96"),
        (LLAMA | {"hidden_act": "SILU"}, {}, "cannot build it: it does not know 'SILU'"),
        (LLAMA | {"vocab_size": None}, {}, "cannot build it: .*vocab_size"),
        (LLAMA | {"num_hidden_layers": 10**9}, {}, "the most is 10,000"),
        (LLAMA | {"model_type": "unheard_of"}, {}, "has no model_type 'unheard_of'"),
        (LLAMA | {"quantization_config": "fp8"}, {}, "quantization_config is damaged"),
        (LLAMA, {"tp": 4}, "num_attention_heads is 6, which --tp 4 does not divide"),
        (
            {"model_type": "gpt2", "n_layer": 1},
            {"tp": 2},
            "tensor-parallel plan, and gpt2 has none",
        ),
        ({"model_type": "resnet"}, {}, "calls no tuned operator; .*no tuned Conv2d"),
        (LLAMA, {"layers": ["router"]}, "has no layer 'router'; it has q, qkv, k, v, o"),
        (LLAMA, {"options": {"colour": "red"}}, "has an option 'colour'"),
    ],
)
def test_nothing_is_guessed(tmp_path, config, flags, message):
    with pytest.raises(ValueError, match=message):
        of_model(saved(tmp_path, config), **flags)


def test_of_a_hub_id_only_the_config_is_fetched(tmp_path):
    body, asked = json.dumps(LLAMA).encode(), set()
    files = {"/owner/small/resolve/main/config.json"}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.add(self.path)
            self.send_response(200 if self.path in files else 404)
            if self.path.startswith("/owner/small/") and self.path not in files:
                self.send_header("X-Error-Code", "EntryNotFound")
            for header in {
                "ETag": "1",
                "X-Repo-Commit": "a" * 40,
                "Content-Length": len(body),
            }.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path}
        env |= {"HF_HUB_OFFLINE": 0, "HF_HUB_DISABLE_TELEMETRY": 1, "no_proxy": "127.0.0.1"}
        flags = ("search", "--layers", "o", "--m", 8, "--target", "cpu", "--dry-run", "--model")
        (row,) = cli_json(*flags, "owner/small", env=env)
        assert files | {"/owner/small/resolve/main/hf_quant_config.json"} == asked
        assert "the hub says" in cli(*flags, "owner/missing", env=env, status=2).stderr
        server.shutdown()
    assert row["shape"] == {"m": 8, "n": 96, "k": 96}
