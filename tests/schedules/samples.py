"""Configs that between them take every branch of every generated template."""

from functools import cache

import pytest

from tests.helpers import H100
from tuner.candidates import Candidate
from tuner.ops import OPERATORS
from tuner.ops.core.parsing import parse_pairs
from tuner.schedules import TEMPLATES
from tuner.schedules.device import cpu_device

T, F = True, False
PAIRS, ADDED = "activation=swiglu", "residual=1"
BLOCKS, BOUNDS = "x_scale=block", "kv_starts=1 kv_lens=1"
DEEPSEEK = "scoring=sigmoid bias=1 groups=8 top_groups=4 renormalize=1 scale=2.5"
GPT_OSS = "activation=swiglu_oai limit=1.5 bias=1 interleaved=1 transposed=1"
ZEROS = "w_dtype=int4 group_size=32 zero_points=1"
MAP, EPILOGUE = "formula=max(e0,0)*c0-r0/(1+abs(e1))", "formula=tanh(p0+c0)*r0+e0"
ADD_NORM = "formula=(s:=e0+e1,c0*(s*rsqrt(mean(s*s)+1e-6)))"
LAYER_NORM = "formula=(s:=e0-mean(e0))*rsqrt(mean(s*s)+1e-5)*c0+c1"
ROPE = ",".join(f"cat({x}[0:32]*t0+cat(-{x}[16:32],{x}[0:16])*t1,{x}[32:64])" for x in "qk")
NORMED = "c0*q*rsqrt(mean(q*q)+1e-6)*t0,k*t0+cat(-k[16:32],cat(k[0:16],k[32:64]))*t1"
# (template, dtype and any sparsity, options, knobs in their declared order)
_SAMPLES = [
    ("cpu.gemm", "fp32", "bias=1", ("n", 6, 2, 4, 2, 128)),
    ("cpu.gemm", "fp16", "", ("m", 4, 3, 8, 1, 32)),
    ("cpu.gemm", "bf16", "bias=1", ("n", 1, 1, 1, 1, 32)),
    ("cpu.gemm", "bf16", "bias=1 activation=gelu out_dtype=fp32", ("m", 12, 1, 1, 4, 256)),
    ("cpu.gemm", "fp8", "bias=1 activation=gelu", ("n", 6, 2, 4, 2, 128)),
    ("cpu.gemm", "fp8", f"{BLOCKS} out_dtype=fp16 activation=silu", ("n", 4, 2, 4, 1, 32)),
    ("cpu.gemm", "int8", "out_dtype=int32", ("m", 4, 2, 4, 1, 128)),
    ("cpu.gemm", "fp4", "x_scale=tensor activation=relu", ("n", 4, 2, 4, 1, 32)),
    ("cpu.gemm", "fp16 4:6", "bias=1", ("n", 4, 2, 4, 1, 128)),
    ("cpu.gemm", "fp8 6:8", BLOCKS, ("m", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "fp4 2:4", "", ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "fp16", "prepacked=1", ("n", 4, 2, 4, 1, 32)),
    ("cpu.panel_gemm", "fp32", "bias=1", ("n", 6, 2, 8, 2, 128, False)),
    ("cpu.panel_gemm", "fp32", "", ("n", 4, 3, 8, 2, 128, True)),
    ("cpu.panel_gemm", "fp32", "prepacked=1 activation=silu", ("n", 1, 4, 1, 1, 256, True)),
    ("cpu.panel_gemm", "bf16", "", ("m", 4, 3, 32, 1, 128, True)),
    ("cpu.panel_gemm", "int8", "out_dtype=int32", ("m", 6, 1, 1, 4, 128, False)),
    ("cpu.panel_gemm", "int8", "prepacked=1 bias=1", ("n", 4, 2, 8, 2, 128, True)),
    ("cpu.gemv", "fp32", "bias=1", (1, 4, 2, 4096)),
    ("cpu.gemv", "fp16", "activation=relu", (4, 2, 1, 0)),
    ("cpu.gemv", "int8", "", (2, 1, 2, 8192)),
    ("cuda.gemm_simt", "bf16 2_inf", "bias=1", (32, 32, 16, 2, 4)),
    ("cuda.gemm_simt", "int8 10:12", "", (32, 32, 16, 2, 2)),
    ("cuda.gemm_simt", "fp32", "bias=1", (128, 128, 16, 8, 8)),
    ("cuda.gemm_simt", "fp32", "", (16, 32, 128, 1, 4)),
    ("cuda.gemm_simt", "fp8", f"{BLOCKS} bias=1 activation=gelu_tanh", (32, 64, 16, 2, 4)),
    ("cuda.gemm_simt", "int8", "out_dtype=int32", (32, 64, 32, 2, 4)),
    ("cuda.gemm_simt", "fp4", "out_dtype=fp32", (32, 64, 32, 2, 4)),
    ("cuda.gemm_wmma", "bf16", "bias=1", (128, 128, 32, 64, 32)),
    ("cuda.gemm_wmma", "fp16", "", (16, 16, 128, 16, 16)),
    ("cuda.gemm_wmma", "fp16", "bias=1 activation=silu out_dtype=fp32", (32, 64, 16, 16, 16)),
    ("hopper.gemm", "bf16", "bias=1", (128, 256, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm", "fp16", "bias=1", (256, 192, 3, 1, 2, 4, F, F, F)),
    ("hopper.gemm", "fp16", "", (128, 112, 7, 2, 2, 16, T, T, T)),
    ("hopper.gemm", "bf16", "bias=1 activation=gelu", (64, 16, 16, 1, 4, 1, F, T, T)),
    ("hopper.gemm", "bf16", "bias=1 activation=relu", (64, 96, 10, 1, 1, 4, T, F, F)),
    ("hopper.gemm", "bf16", "", (64, 112, 5, 4, 2, 1, F, T, T)),
    ("hopper.gemm", "fp32", "allow_tf32=1 bias=1", (128, 128, 4, 2, 1, 4, F, F, T)),
    ("hopper.gemm", "fp8", "bias=1 activation=silu", (256, 128, 4, 1, 2, 4, F, F, T)),
    ("hopper.gemm", "fp8", "x_scale=tensor out_dtype=fp32", (128, 176, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm", "fp8", "fast_accum=1 out_dtype=fp16", (128, 128, 5, 1, 1, 8, T, F, T)),
    ("hopper.gemm", "fp8", f"{BLOCKS} bias=1", (128, 160, 5, 2, 1, 4, F, F, T)),
    ("hopper.gemm", "fp8", BLOCKS, (128, 112, 3, 4, 1, 4, F, F, T)),
    ("hopper.gemm", "fp8", "", (64, 128, 8, 2, 4, 1, F, T, T)),
    ("hopper.gemm", "fp8", f"{BLOCKS} out_dtype=fp32", (256, 128, 3, 1, 1, 1, F, F, F)),
    ("hopper.gemm", "int8", "out_dtype=int32", (128, 256, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm", "int8", "bias=1 activation=gelu_tanh", (128, 48, 8, 1, 1, 4, T, F, T)),
    ("hopper.gemm", "fp4", "bias=1", (128, 144, 4, 2, 2, 4, F, F, T)),
    ("hopper.gemm", "fp4", "out_dtype=fp32", (64, 48, 8, 4, 1, 1, F, F, F)),
    ("hopper.gemm", "bf16", f"bias=1 {ADDED}", (192, 192, 4, 1, 2, 4, F, F, T)),
    ("hopper.gemm", "int8", "", (192, 80, 6, 2, 1, 1, T, F, T)),
    ("hopper.swapped_gemm", "bf16", f"bias=1 {ADDED}", (144, 192, 5, 1, 4, 1, F, T, T)),
    ("hopper.swapped_gemm", "fp16", f"{PAIRS} out_dtype=fp32", (80, 128, 7, 2, 1, 4, T, F, F)),
    ("hopper.narrow_gemm", "bf16", f"bias=1 {ADDED}", (144, 128, 6, 3, F, T)),
    ("hopper.narrow_gemm", "fp8", "", (80, 64, 6, 2, F, T)),
    ("hopper.narrow_gemm", "bf16", "bias=1", (8, 64, 16, 1, T, T)),
    ("hopper.narrow_gemm", "fp16", "bias=1 activation=silu", (32, 128, 4, 3, F, T)),
    ("hopper.narrow_gemm", "bf16", "", (256, 128, 3, 2, F, F)),
    ("hopper.narrow_gemm", "fp32", "allow_tf32=1", (16, 64, 6, 2, F, T)),
    ("hopper.narrow_gemm", "fp8", "bias=1 out_dtype=fp32", (128, 64, 4, 2, T, T)),
    ("hopper.narrow_gemm", "fp8", BLOCKS, (16, 128, 5, 2, F, T)),
    ("hopper.narrow_gemm", "int8", "", (256, 64, 3, 1, F, F)),
    ("hopper.narrow_gemm", "int8", "out_dtype=int32", (64, 64, 4, 4, F, T)),
    ("hopper.narrow_gemm", "fp4", "w_scale=tensor", (8, 128, 6, 2, T, T)),
    ("hopper.sparse_gemm", "bf16 2:4", "bias=1", (192, 256, 4, 1, 2, 4, F, F, T)),
    ("hopper.sparse_gemm", "fp16 6:8", "activation=silu", (176, 128, 7, 2, 1, 4, T, F, T)),
    ("hopper.sparse_gemm", "bf16 2_inf", "out_dtype=fp32", (48, 64, 5, 4, 2, 1, F, T, F)),
    ("hopper.sparse_gemm", "fp8 4:6", "bias=1", (192, 128, 6, 2, 1, 4, F, F, T)),
    ("hopper.sparse_gemm", "fp8 2:4", "out_dtype=fp32", (80, 256, 3, 1, 1, 8, F, F, T)),
    ("hopper.sparse_gemm", "int8 14:16", "out_dtype=int32", (256, 128, 5, 1, 2, 4, F, F, T)),
    ("hopper.sparse_gemm", "fp4 8:10", "bias=1", (128, 256, 4, 2, 2, 4, F, F, T)),
    ("hopper.sparse_narrow_gemm", "bf16 4:6", "bias=1", (64, 128, 6, 2, T, T)),
    ("hopper.sparse_narrow_gemm", "fp8 2:4", BLOCKS, (32, 128, 4, 1, F, T)),
    ("hopper.sparse_narrow_gemm", "fp8 6:8", "", (16, 64, 3, 3, F, F)),
    ("hopper.sparse_narrow_gemm", "fp4 2:4", "", (8, 64, 16, 2, T, T)),
    ("hopper.gemv", "bf16", "bias=1", (8, 16, 8, 4, T, T)),
    ("hopper.gemv", "fp16", "activation=gelu", (16, 32, 2, 2, F, F)),
    ("hopper.gemv", "fp8", "bias=1 out_dtype=fp32", (16, 16, 16, 2, F, T)),
    ("hopper.gemv", "int8", "out_dtype=int32", (8, 32, 4, 8, T, T)),
    ("cpu.gemm", "bf16", f"bias=1 {PAIRS} {ADDED}", ("n", 4, 2, 4, 1, 32)),
    ("cpu.gemm", "int8", PAIRS, ("m", 6, 1, 1, 1, 32)),
    ("cpu.panel_gemm", "fp32", f"{ADDED} activation=relu", ("n", 4, 2, 8, 2, 128, False)),
    ("cpu.panel_gemm", "fp32", f"bias=1 {PAIRS}", ("n", 4, 2, 8, 2, 128, False)),
    ("cpu.panel_gemm", "fp32", f"{PAIRS} {ADDED}", ("m", 6, 1, 8, 2, 128, False)),
    ("cpu.gemv", "fp16", f"bias=1 {PAIRS} {ADDED}", (2, 2, 1, 0)),
    ("cuda.gemm_simt", "fp32", f"bias=1 {PAIRS} {ADDED}", (32, 64, 16, 2, 4)),
    ("cuda.gemm_wmma", "bf16", f"{PAIRS} {ADDED}", (32, 64, 16, 16, 16)),
    ("hopper.gemm", "bf16", f"bias=1 {ADDED}", (128, 256, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm", "fp16", f"bias=1 {PAIRS}", (128, 112, 6, 1, 2, 4, T, F, T)),
    ("hopper.gemm", "fp8", f"{PAIRS} {ADDED} out_dtype=fp32", (128, 128, 4, 1, 1, 4, F, F, T)),
    ("hopper.narrow_gemm", "bf16", f"bias=1 {PAIRS} {ADDED}", (32, 128, 4, 3, F, T)),
    ("hopper.narrow_gemm", "int8", f"{ADDED} out_dtype=fp32", (16, 64, 4, 1, F, T)),
    ("hopper.sparse_gemm", "bf16 2:4", f"bias=1 {ADDED}", (128, 128, 4, 1, 2, 4, F, F, T)),
    ("hopper.sparse_gemm", "int8 6:8", f"{PAIRS} {ADDED}", (80, 128, 4, 1, 1, 4, T, F, T)),
    ("hopper.sparse_narrow_gemm", "fp16 2:4", PAIRS, (16, 64, 3, 2, F, T)),
    ("hopper.gemv", "bf16", f"bias=1 {PAIRS} {ADDED}", (8, 16, 8, 4, T, T)),
    ("hopper.gemv", "fp8", ADDED, (16, 32, 2, 2, F, F)),
    ("cpu.gemm", "bf16", ZEROS, ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "fp16", "w_dtype=int8 bias=1", ("m", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "bf16", "w_dtype=fp8", ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "bf16", "w_dtype=mxfp4", ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "fp16", "w_dtype=nvfp4", ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "bf16", "w_dtype=q4_k bias=1", ("n", 4, 1, 4, 1, 32)),
    ("cpu.gemm", "fp32", "w_dtype=q5_0", ("m", 4, 1, 4, 1, 32)),
    ("cuda.gemm_simt", "fp16", "w_dtype=q6_k", (32, 32, 16, 2, 4)),
    ("cpu.lowbit_gemm", "bf16", f"{ZEROS} {PAIRS} bias=1", (4, 32, T)),
    ("cpu.lowbit_gemm", "bf16", "w_dtype=int8", (1, 64, T)),
    ("cpu.lowbit_gemm", "fp16", "w_dtype=fp8 group_size=16", (2, 16, F)),
    ("cpu.lowbit_gemm", "bf16", "w_dtype=nvfp4", (1, 16, F)),
    ("cpu.lowbit_gemm", "bf16", "w_dtype=mxfp4", (2, 64, F)),
    ("cuda.gemm_simt", "bf16", "w_dtype=nvfp4", (32, 32, 16, 2, 4)),
    ("cuda.gemm_simt", "fp16", "w_dtype=int4", (32, 32, 16, 2, 4)),
    ("cuda.gemm_simt", "bf16", "w_dtype=fp8 group_size=64", (32, 32, 16, 2, 4)),
    ("hopper.lowbit_gemm", "bf16", f"w_dtype=int4 {ADDED}", (256, 128, 3, 1, 2, 4, F, F, T)),
    ("hopper.lowbit_gemm", "fp16", ZEROS, (128, 256, 4, 2, 1, 4, F, F, T)),
    ("hopper.lowbit_gemm", "bf16", f"w_dtype=mxfp4 {PAIRS}", (64, 128, 4, 1, 1, 4, T, F, T)),
    ("hopper.lowbit_gemm", "bf16", "w_dtype=int8 bias=1", (128, 192, 3, 4, 1, 1, F, F, F)),
    ("hopper.lowbit_gemm", "fp16", "w_dtype=fp8", (48, 64, 6, 1, 2, 1, F, T, T)),
    ("hopper.lowbit_gemm", "bf16", "w_dtype=nvfp4", (128, 128, 4, 4, 1, 4, F, F, T)),
    ("hopper.lowbit_narrow_gemm", "fp16", "w_dtype=nvfp4", (16, 64, 6, 2, T, T)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=int4 group_size=16", (8, 64, 6, 1, T, F)),
    ("hopper.lowbit_narrow_gemm", "bf16", f"{ZEROS} bias=1", (8, 128, 6, 3, T, T)),
    ("hopper.lowbit_narrow_gemm", "fp16", "w_dtype=int8 group_size=64", (32, 64, 4, 2, F, T)),
    ("hopper.lowbit_narrow_gemm", "bf16", f"w_dtype=fp8 {PAIRS}", (208, 128, 3, 1, F, F)),
    ("hopper.lowbit_gemm", "bf16", f"w_dtype=q4_k {ADDED}", (160, 128, 2, 2, 1, 4, F, F, T)),
    ("hopper.lowbit_gemm", "fp16", "w_dtype=q6_k bias=1", (96, 256, 2, 4, 2, 4, F, F, T)),
    ("hopper.lowbit_gemm", "bf16", f"w_dtype=q8_0 {PAIRS}", (128, 64, 4, 1, 1, 4, T, F, F)),
    ("hopper.lowbit_gemm", "bf16", "w_dtype=q5_1", (96, 192, 4, 1, 2, 1, F, T, T)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=q4_k", (8, 64, 6, 2, T, T)),
    ("hopper.lowbit_narrow_gemm", "fp16", "w_dtype=q4_0 bias=1", (16, 128, 5, 3, T, T)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=q5_0", (176, 128, 3, 1, F, F)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=q2_k", (32, 64, 4, 1, F, T)),
    ("hopper.lowbit_narrow_gemm", "fp16", "w_dtype=q3_k", (8, 128, 4, 2, T, F)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=q5_k", (64, 64, 3, 1, F, T)),
    ("hopper.lowbit_narrow_gemm", "bf16", "w_dtype=q8_k", (8, 64, 3, 1, F, T)),
    ("cpu.quantize_rows", "fp32", "", ("rows",)),
    ("cpu.quantize_rows", "bf16", "out_dtype=int8 group_size=128", ("groups",)),
    ("cpu.quantize_rows", "fp16", "out_dtype=fp4", ("none",)),
    ("cpu.quantize_rows", "fp32", "out_dtype=fp4 scale=row", ("rows",)),
    ("cpu.quantize_rows", "bf16", "out_dtype=fp4 lift=4:6", ("rows",)),
    ("cuda.quantize_rows", "bf16", "", (256,)),
    ("cuda.quantize_rows", "bf16", "lift=2_inf", (64,)),
    ("cuda.quantize_rows", "fp32", "out_dtype=fp4 group_size=32", (32,)),
    ("cuda.quantize_rows", "fp16", "out_dtype=int8 scale=tensor", (64,)),
    ("hopper.quantize_rows", "bf16", "", (256, 3, T)),
    ("hopper.quantize_rows", "fp16", "group_size=128", (8, 2, F)),
    ("hopper.quantize_rows", "fp32", "out_dtype=fp4", (64, 8, T)),
    ("hopper.quantize_rows", "bf16", "out_dtype=int8 scale=row", (128, 4, T)),
    ("hopper.quantize_rows", "bf16", "lift=6:8", (32, 3, T)),
    ("hopper.quantize_rows", "fp16", "out_dtype=fp4 lift=14:16", (256, 2, F)),
    ("cpu.silu", "fp32", "", (4, T)),
    ("cpu.gelu", "fp32", "", (2, F)),
    ("cpu.gelu", "bf16", "approximate=tanh", (1, T)),
    ("cpu.swiglu", "fp16", "", (2, T)),
    ("cpu.add", "bf16", "", (8, F)),
    ("cuda.silu", "fp16", "", (128, 1)),
    ("cuda.gelu", "fp32", "", (256, 2)),
    ("cuda.swiglu", "bf16", "", (128, 4)),
    ("cuda.add", "fp32", "", (512, 8)),
    ("hopper.silu", "fp32", "", (64, 1, T)),
    ("hopper.gelu", "bf16", "", (128, 2, T)),
    ("hopper.gelu", "fp32", "approximate=tanh", (128, 1, F)),
    ("hopper.swiglu", "bf16", "", (256, 2, T)),
    ("hopper.add", "fp16", "", (512, 4, F)),
    ("hopper.axpy", "fp32", "", (128, 2, T)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q4_k", ("vnni", 1, 4096)),
    ("cpu.quant_gemv", "bf16", "w_dtype=q6_k", ("vnni", 4, 0)),
    ("cpu.quant_gemv", "fp16", "w_dtype=q5_1", ("vnni", 2, 8192)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q8_k", ("vnni", 1, 0)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q8_0", ("avx2", 2, 4096)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q5_k", ("avx2", 1, 0)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q2_k", ("avx2", 1, 0)),
    ("cpu.quant_gemv", "fp32", "w_dtype=q3_k", ("generic", 1, 0)),
    ("cpu.quant_gemv", "bf16", "w_dtype=q4_0", ("generic", 2, 4096)),
    ("cpu.dequantize", "fp32", "w_dtype=q4_k", (T,)),
    ("cpu.dequantize", "bf16", "w_dtype=q5_0", (F,)),
    ("cuda.quant_gemv", "bf16", "w_dtype=q4_k", (1, 2, 8)),
    ("cuda.quant_gemv", "fp32", "w_dtype=q5_0", (4, 1, 2)),
    ("cuda.dequantize", "fp32", "w_dtype=q3_k", (128,)),
    ("cuda.dequantize", "fp16", "w_dtype=q8_0", (64,)),
    ("hopper.quant_gemv", "bf16", "w_dtype=q4_k", (1, 32, 8, 2, T, T)),
    ("hopper.quant_gemv", "fp16", "w_dtype=q6_k", (4, 64, 4, 1, F, T)),
    ("hopper.quant_gemv", "fp32", "w_dtype=q8_0", (16, 32, 2, 3, T, F)),
    ("hopper.quant_gemv", "bf16", "w_dtype=q2_k", (2, 32, 16, 1, F, T)),
    ("hopper.quant_gemv", "bf16", "w_dtype=q5_1", (8, 64, 4, 2, F, T)),
    ("cpu.rms_norm", "fp32", "weight=0", (8, F, F)),
    ("cpu.rms_norm", "bf16", "residual=1", (2, T, T)),
    ("cpu.layer_norm", "fp32", "", (4, T, T)),
    ("cpu.softmax", "fp32", "", (4, T, F)),
    ("cpu.softmax", "fp16", "", (1, F, T)),
    ("cuda.rms_norm", "bf16", "residual=1", (256,)),
    ("cuda.layer_norm", "fp32", "", (1024,)),
    ("cuda.softmax", "fp16", "", (32,)),
    ("cuda.online_layer_norm", "fp32", "", (32,)),
    ("cuda.online_softmax", "bf16", "", (512,)),
    ("hopper.rms_norm", "bf16", "residual=1", (128, 4, 1, T)),
    ("hopper.rms_norm", "fp32", "weight=0", (16, 8, 1, F)),
    ("hopper.layer_norm", "fp32", "", (1024, 8, 8, T)),
    ("hopper.layer_norm", "fp16", "bias=0", (64, 2, 1, T)),
    ("hopper.softmax", "bf16", "", (256, 3, 2, T)),
    ("cpu.map.rope", "fp32", "", (2, T)),
    ("cpu.map.rope", "bf16", "interleaved=1 fp32_angles=1", (1, F)),
    ("cuda.map.rope", "bf16", "fp32_angles=1", (128, 2, F)),
    ("cuda.map.rope", "fp16", "interleaved=1", (256, 1, T)),
    ("cpu.rows.swiglu_quantize", "bf16", "group_size=128", (2, T, F)),
    ("cpu.rows.swiglu_quantize", "fp32", "out_dtype=int8", (1, F, T)),
    ("cuda.rows.swiglu_quantize", "bf16", "group_size=128", (8, 2, 1, T, "resident", F)),
    ("cuda.rows.swiglu_quantize", "fp16", "", (256, 2, 2, T, "resident", F)),
    ("cuda.rows.swiglu_quantize", "fp32", "out_dtype=int8", (64, 2, 1, F, "streamed", T)),
    ("cpu.rows.swiglu_quantize", "bf16", "out_dtype=int8 lift=6:8", (2, T, F)),
    ("cpu.rows.swiglu_quantize", "fp16", "scale=tensor", (2, T, F)),
    ("cpu.rows.rms_norm_quantize", "bf16", "scale=tensor lift=4:6 residual=1", (2, T, T)),
    ("cuda.rows.swiglu_quantize", "bf16", "scale=tensor", (256, 2, 1, T, "streamed", F)),
    ("cuda.rows.swiglu_quantize", "bf16", "lift=4:6", (256, 2, 1, T, "streamed", F)),
    ("cuda.rows.rms_norm_quantize", "bf16", "scale=tensor", (256, 2, 1, T, "resident", F)),
    ("hopper.swiglu_quantize", "bf16", "out_dtype=int8 lift=6:8", (256, 3, T)),
    ("hopper.rms_norm_quantize", "fp16", "lift=4:6", (32, 3, F)),
    ("hopper.rms_norm_quantize", "bf16", "lift=6:8 scale=tensor weight=0", (128, 2, T)),
    ("hopper.rms_norm_quantize", "bf16", "group_size=128", (128, 4, T)),
    ("hopper.rms_norm_quantize", "fp32", "out_dtype=int8 group_size=32", (64, 2, F)),
    ("cpu.rows.rms_norm_quantize", "bf16", "residual=1", (2, T, T)),
    ("cuda.rows.rms_norm_quantize", "bf16", "residual=1", (256, 2, 1, T, "resident", F)),
    (
        "cuda.rows.rms_norm_quantize",
        "fp16",
        "weight=0 out_dtype=int8",
        (128, 1, 2, T, "streamed", F),
    ),
    ("cpu.map.fused_rows", "bf16", f"{MAP} types=c0:fp32", (2, T)),
    ("cpu.rows.fused_rows", "fp32", ADD_NORM, (2, T, F)),
    ("cpu.stages.fused_rows", "fp16", LAYER_NORM, (1, T, 1)),
    ("cuda.map.fused_rows", "bf16", f"{MAP} types=y0:fp32", (128, 2, T)),
    ("cuda.rows.fused_rows", "bf16", ADD_NORM, (256, 2, 1, T, "resident", F)),
    ("cuda.rows.fused_rows", "fp16", LAYER_NORM, (128, 2, 1, T, "streamed", F)),
    ("cuda.stages.fused_rows", "fp32", "", (64, 2, 1, T)),
    ("cpu.map.fused_heads", "fp32", f"formula=({ROPE}) table=32", (2, T)),
    ("cpu.rows.fused_heads", "bf16", f"formula=({NORMED})", (1, T, F)),
    ("cpu.stages.fused_heads", "fp16", "", (1, F, 1)),
    ("cuda.map.fused_heads", "bf16", f"formula=({ROPE}) table=32", (128, 1, T)),
    ("cuda.rows.fused_heads", "bf16", f"formula=({NORMED})", (8, 1, 1, T, "resident", F)),
    ("cuda.stages.fused_heads", "fp16", "", (8, 1, 1, T)),
    ("cpu.map.cached_heads", "bf16", f"formula=({ROPE},v) table=32 consecutive=1", (1, T)),
    ("cpu.rows.cached_heads", "fp32", "", (1, T, F)),
    ("cpu.stages.cached_heads", "fp32", "consecutive=1", (1, F, 1)),
    ("cuda.map.cached_heads", "bf16", f"formula=({ROPE},v) table=32 consecutive=1", (64, 1, T)),
    ("cuda.rows.cached_heads", "bf16", f"formula=({NORMED},v)", (8, 1, 1, T, "resident", F)),
    ("cuda.rows.cached_heads", "fp32", "consecutive=1", (64, 1, 1, F, "streamed", F)),
    ("cuda.stages.cached_heads", "fp16", "", (8, 1, 1, T)),
    ("cpu.gemm.fused_gemm", "bf16", EPILOGUE, ("n", 4, 2, 4, 1, 32)),
    ("cpu.panel_gemm.fused_gemm", "fp32", "", ("n", 4, 2, 8, 2, 128, False)),
    ("cpu.panel_gemm.fused_gemm", "bf16", "formula=log(2+sin(p0))", ("n", 4, 2, 8, 2, 128, False)),
    ("cpu.gemv.fused_gemm", "bf16", "", (2, 2, 1, 0)),
    ("cpu.gemv.fused_gemm", "bf16", "", (1, 2, 4, 0)),
    ("cuda.gemm_simt.fused_gemm", "fp32", EPILOGUE, (32, 64, 16, 2, 4)),
    ("hopper.gemm.fused_gemm", "bf16", "", (128, 256, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm.fused_gemm", "bf16", "formula=log(2+sin(p0))*p1", (192, 96, 5, 1, 1, 4, F, F, T)),
    ("cuda.gemm_simt.fused_gemm", "fp32", "formula=log(2+sin(p0))", (32, 64, 16, 2, 4)),
    ("hopper.narrow_gemm.fused_gemm", "fp16", EPILOGUE, (32, 128, 4, 3, F, T)),
    ("hopper.gemv.fused_gemm", "bf16", "gain=1 eps=1e-5", (8, 16, 8, 4, T, T)),
    ("hopper.gemv.fused_gemm", "bf16", f"gain=1 plus_one=1 {EPILOGUE}", (16, 32, 4, 2, F, T)),
    ("cpu.lowbit_gemm.fused_gemm", "bf16", "w_dtype=int4", (2, 32, T)),
    ("cpu.gemm.fused_gemm", "fp16", ZEROS, ("n", 4, 1, 4, 1, 32)),
    ("cuda.gemm_simt.fused_gemm", "bf16", "w_dtype=int8", (32, 32, 16, 2, 4)),
    ("hopper.lowbit_narrow_gemm.fused_gemm", "bf16", "w_dtype=int4", (16, 128, 6, 3, T, T)),
    ("hopper.lowbit_narrow_gemm.fused_gemm", "fp16", f"{ZEROS} {EPILOGUE}", (32, 64, 4, 1, F, T)),
    ("hopper.lowbit_gemm.fused_gemm", "bf16", f"{ZEROS} {EPILOGUE}", (64, 64, 4, 1, 1, 4, T, F, T)),
    ("hopper.lowbit_narrow_gemm.qkv_gemm", "bf16", "w_dtype=int4 bias=1", (8, 128, 6, 2, T, T)),
    (
        "hopper.lowbit_gemm.qkv_gemm",
        "bf16",
        "w_dtype=mxfp4 bias=1",
        (128, 128, 4, 2, 1, 4, F, F, T),
    ),
    ("cpu.gemm.fused_gemm", "fp32", "w_dtype=q4_k", ("n", 4, 1, 4, 1, 32)),
    ("hopper.lowbit_narrow_gemm.fused_gemm", "bf16", "w_dtype=q6_k", (16, 128, 4, 2, T, T)),
    ("hopper.lowbit_narrow_gemm.qkv_gemm", "fp16", "w_dtype=q4_0 bias=1", (8, 128, 6, 2, T, T)),
    ("hopper.lowbit_gemm.qkv_gemm", "bf16", "w_dtype=q4_k", (96, 192, 2, 2, 1, 4, F, F, T)),
    ("hopper.gemm.qkv_gemm", "bf16", "bias=1", (128, 192, 4, 2, 1, 8, F, F, T)),
    ("hopper.gemm.qkv_gemm", "fp16", "", (128, 144, 5, 1, 2, 1, T, F, T)),
    ("hopper.narrow_gemm.qkv_gemm", "bf16", "bias=1", (16, 128, 4, 3, T, T)),
    ("hopper.gemv.qkv_gemm", "bf16", "bias=1 gain=1 eps=1e-6", (16, 16, 8, 4, T, T)),
    ("hopper.gemv.qkv_gemm", "fp16", "", (8, 32, 4, 2, F, T)),
    ("cpu.gemm.gated_gemm", "bf16", "activation=relu", ("n", 4, 2, 4, 1, 32)),
    ("cpu.panel_gemm.gated_gemm", "fp32", "", ("n", 4, 2, 8, 2, 128, False)),
    ("cpu.gemv.gated_gemm", "fp16", "activation=gelu", (2, 2, 1, 0)),
    ("cuda.gemm_simt.gated_gemm", "fp32", "", (32, 64, 16, 2, 4)),
    ("hopper.gemm.gated_gemm", "bf16", "", (128, 256, 4, 2, 1, 8, F, F, T)),
    ("hopper.narrow_gemm.gated_gemm", "fp16", "activation=gelu_tanh", (32, 128, 4, 3, F, T)),
    ("hopper.gemv.gated_gemm", "bf16", "activation=gelu", (8, 16, 8, 4, T, T)),
    ("cpu.dot", "fp32", "", (4, T, F)),
    ("cpu.dot", "bf16", "", (2, F, F)),
    ("cuda.dot", "fp16", "", (512,)),
    ("hopper.dot", "bf16", "", (1, 1024, 2, T)),
    ("hopper.dot", "fp32", "", (8, 128, 4, T)),
    ("hopper.dot", "fp16", "", (256, 256, 1, F)),
    ("cpu.attention_online", "fp32", "", (2, 6, 2, 24)),
    ("cpu.attention_online", "fp32", f"key_mask=1 {BOUNDS}", (1, 8, 1, 48)),
    ("cpu.attention_full_row", "bf16", "key_mask=1 causal=1", (2, 4, 1, 24)),
    ("cuda.attention_online", "bf16", "key_mask=1 causal=1", (16, 16, 4)),
    ("hopper.attention_online", "bf16", "key_mask=1 causal=1", (2, 144, 4, 1, 1, T, F, T)),
    ("hopper.attention_split_kv", "bf16", f"key_mask=1 {BOUNDS}", (1, 64, 6, 4, 1, F, T, T)),
    ("hopper.attention_full_row", "fp16", "key_mask=1", (1, 64, 4, 1, 1, F, F, T)),
    ("cpu.attention_online", "bf16", f"causal=1 {BOUNDS}", (1, 8, 1, 48)),
    ("cpu.attention_full_row", "fp16", "causal=1 window=50 kv_lens=1", (2, 4, 1, 24)),
    ("cuda.attention_online", "fp32", f"causal=1 window=50 {BOUNDS}", (16, 16, 4)),
    ("cuda.attention_full_row", "bf16", "kv_lens=1", (4, 32, 1)),
    ("hopper.attention_online", "bf16", "", (2, 176, 4, 1, 1, T, F, T)),
    ("hopper.attention_online", "fp16", f"causal=1 {BOUNDS}", (3, 64, 3, 1, 4, T, F, T)),
    ("hopper.attention_online", "bf16", "window=50 kv_starts=1", (2, 80, 4, 1, 1, F, F, F)),
    ("hopper.attention_split_kv", "bf16", "causal=1 kv_lens=1", (1, 64, 6, 11, 1, F, T, T)),
    ("hopper.attention_split_kv", "fp16", "causal=1 window=300", (2, 128, 5, 2, 16, T, F, F)),
    (
        "hopper.attention_full_row",
        "bf16",
        f"causal=1 window=50 {BOUNDS}",
        (2, 96, 4, 1, 4, T, F, T),
    ),
    ("cpu.topk_gating", "fp32", "", (T,)),
    ("cpu.topk_gating", "bf16", "renormalize=1", (F,)),
    ("cpu.topk_gating", "fp32", DEEPSEEK, (T,)),
    ("cpu.topk_gating", "fp16", "bias=1", (F,)),
    ("cpu.topk_gating", "bf16", "groups=4 top_groups=1 renormalize=1", (F,)),
    ("cpu.topk_gating", "bf16", "scoring=sigmoid", (F,)),
    ("cuda.topk_gating", "bf16", DEEPSEEK, (32,)),
    ("cuda.topk_gating", "fp16", "", (32,)),
    ("hopper.topk_gating", "fp16", "", (32, 4, "rounds", T)),
    ("hopper.topk_gating", "fp32", "renormalize=1", (8, 16, "rounds", F)),
    ("hopper.topk_gating", "bf16", "renormalize=1", (512, 2, "counting", T)),
    ("hopper.topk_gating", "fp32", "", (64, 3, "counting", T)),
    ("cpu.grouped_gemm", "bf16", "bias=1", (4, 3, 48, T)),
    ("cpu.grouped_gemm", "fp32", "transposed=1", (2, 2, 24, F)),
    ("cpu.moe", "bf16", "", (4, 3, 96, T)),
    ("cpu.moe", "fp32", GPT_OSS, (2, 3, 48, T)),
    ("cpu.moe", "fp16", "gated=0 activation=relu2 bias=1", (1, 4, 24, F)),
    ("cuda.grouped_gemm", "bf16", "bias=1", (128, 8)),
    ("cuda.grouped_gemm", "fp32", "transposed=1", (64, 4)),
    ("cuda.moe", "fp16", "", (256, 16)),
    ("cuda.moe", "bf16", GPT_OSS, (64, 8)),
    ("cpu.cosine_streaming", "fp32", "", (2, 2, 48, 64, 4)),
    ("cpu.cosine_gemm", "bf16", "", (3, 1, 192, 16, 2)),
    ("cuda.cosine_streaming", "fp16", "", (32, 4)),
    ("cuda.cosine_gemm", "fp32", "", (16, 1)),
    ("hopper.cosine_streaming", "fp32", "", (16, 32, 8, 4, 1, 1, T)),
    ("hopper.cosine_streaming", "bf16", "", (64, 32, 4, 1, 4, 4, F)),
    ("hopper.cosine_gemm", "fp32", "", (32, 16, 16, 1, 8, 2, T)),
    ("hopper.cosine_gemm", "fp16", "", (8, 16, 4, 2, 1, 4, F)),
]

# These are built for a width that is no multiple of a vector.
_RAGGED = [
    ("hopper.add", "bf16", "", (128, 2, T)),
    ("hopper.swiglu", "fp32", "", (64, 1, T)),
    ("hopper.rms_norm", "bf16", "residual=1", (256, 2, 1, T)),
    ("hopper.layer_norm", "fp32", "", (512, 4, 2, T)),
    ("hopper.softmax", "fp16", "", (1024, 4, 8, F)),
    ("hopper.quantize_rows", "bf16", "", (128, 4, T)),
    ("hopper.quantize_rows", "fp16", "out_dtype=int8 scale=row", (64, 8, T)),
    ("hopper.quantize_rows", "bf16", "group_size=128", (16, 1, T)),
]
_HALF_VECTORS = [
    ("hopper.rms_norm", "bf16", "residual=1", (16, 2, 1, T)),
    ("hopper.layer_norm", "fp16", "", (32, 1, 1, T)),
    ("hopper.softmax", "bf16", "", (64, 4, 1, F)),
]


def sizes_for(op, sizes=(512, 512, 512)):
    """The last few of these, where the operator takes them."""
    own = {"topk_gating": (sizes[0], 128, 8), "cosine_topk": (*sizes, 10)}
    own["attention"] = (2, 8, 2, *sizes[:2], min(sizes[2], 128))
    own["quant_gemv"] = (*sizes[:2], -(-sizes[2] // 256) * 256)
    own["grouped_gemm"] = (sizes[0], 5, *sizes[1:])
    own["moe"] = (sizes[0], 6, 2, *sizes[1:])
    own["rope"] = (sizes[0], 8, 2, 128, 48)
    own["qkv_gemm"] = (sizes[0], 256, 64, sizes[2])
    own["fused_heads"] = (2, sizes[0], 8, 2, 64)
    own["cached_heads"] = (*own["fused_heads"], sizes[0] + 9)
    own["dequantize"] = own["quant_gemv"][1:]
    return own.get(op.name, sizes[-len(op.size_names) :])


@cache
def _all_samples():
    """A template with no entry above gets the first and the last config of its space."""
    found = [
        (
            Candidate(template, template.config_type(*knobs)),
            operator.workload(sizes, dtype, parse_pairs([options], ""), *sparsity),
        )
        for listed, width in ((_SAMPLES, 512), (_RAGGED, 509), (_HALF_VECTORS, 100))
        for name, kind, options, knobs in listed
        for dtype, *sparsity in [kind.split()]
        for template in [TEMPLATES[name]]
        for operator in [OPERATORS[template.op]]
        for sizes in [sizes_for(operator, (512, 512, width))]
    ]
    listed = {name for name, *_ in _SAMPLES}
    for template in TEMPLATES.values():
        if template.backend == "tvm" and template.name not in listed:
            operator, (target,) = OPERATORS[template.op], template.targets
            workload = operator.workload(sizes_for(operator), operator.defaults[target].dtype)
            configs = template.configs(workload, H100 if target == "cuda" else cpu_device(2))
            found += [
                (Candidate(template, c), workload) for c in configs[:: max(len(configs) - 1, 1)]
            ]
    return found


def samples(target, op=None):
    """Pairs of a candidate and a workload to build it for."""
    return [
        (candidate, workload)
        for candidate, workload in _all_samples()
        if target in candidate.template.targets and op in (None, workload.op)
    ]


def for_samples(wanted=lambda candidate, workload: True):
    """Run a test on the samples that it wants, each on its own target."""
    cases = [
        pytest.param(target, candidate, workload, marks=marks, id=name.replace(" ", ","))
        for target, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
        for candidate, workload in samples(target)
        if wanted(candidate, workload)
        for name in [f"{workload.dtype} {workload.sparsity} {candidate}"]
    ]
    return pytest.mark.parametrize(("target", "candidate", "workload"), cases)
