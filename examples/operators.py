"""Ten operators that no template knows. `python -m tools.declared_speed` times them."""

import math

from tvm import te
from tvm.ir import Expr
from tvm.tirx import PrimFunc, Var

import tuner


def gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + te.erf(x * math.sqrt(0.5)))


@tuner.operator(shape=("m", "k"))
def geglu(m: Var, k: Var, dtype: str) -> PrimFunc:
    """GELU of the first half of each row, times the second half."""
    x = te.placeholder((m, 2 * k), dtype, "x")
    y = te.compute((m, k), lambda i, j: (gelu(x[i, j]) * x[i, k + j]).astype(dtype), "y")
    return te.create_prim_func([x, y])


@tuner.operator(shape=("m", "k"), scalars={"cap": 3})
def soft_cap(m: Var, k: Var, dtype: str) -> PrimFunc:
    """Logits, brought smoothly within plus or minus the cap."""
    x, cap = te.placeholder((m, k), dtype, "x"), te.var("cap", "float32")
    y = te.compute((m, k), lambda i, j: (cap * te.tanh(x[i, j] / cap)).astype(dtype), "y")
    return te.create_prim_func([x, cap, y])


@tuner.operator(shape=("m", "k"))
def add_gemma_norm(m: Var, k: Var, dtype: str) -> PrimFunc:
    """The sum of x and a residual, and Gemma's RMS norm of that sum."""
    x, residual = (te.placeholder((m, k), dtype, name) for name in ("x", "residual"))
    weight, r = te.placeholder((k,), dtype, "weight"), te.reduce_axis((0, k), "r")
    total = te.compute((m, k), lambda i, j: x[i, j] + residual[i, j], "total")
    squares = te.compute((m,), lambda i: te.sum(total[i, r] * total[i, r], r), "squares")
    scale = te.compute((m,), lambda i: te.rsqrt(squares[i] / k + 1e-6), "scale")
    y = te.compute((m, k), lambda i, j: (total[i, j] * scale[i] * (1 + weight[j])).astype(dtype))
    return te.create_prim_func([x, residual, weight, y, total])


@tuner.operator(shape=("tokens", "heads", "dim"))
def qk_norm(tokens: Var, heads: Var, dim: Var, dtype: str) -> PrimFunc:
    """The RMS norm of each head."""
    x, weight = te.placeholder((tokens, heads, dim), dtype, "x"), te.placeholder((dim,), dtype, "w")
    r = te.reduce_axis((0, dim), "r")
    squares = te.compute((tokens, heads), lambda t, h: te.sum(x[t, h, r] * x[t, h, r], r))
    scale = te.compute((tokens, heads), lambda t, h: te.rsqrt(squares[t, h] / dim + 1e-6))
    y = te.compute(x.shape, lambda t, h, d: (x[t, h, d] * scale[t, h] * weight[d]).astype(dtype))
    return te.create_prim_func([x, weight, y])


def log_sum_exp(x: te.Tensor) -> te.Tensor:
    m, k = x.shape
    r, s = te.reduce_axis((0, k), "r"), te.reduce_axis((0, k), "s")
    most = te.compute((m,), lambda i: te.max(x[i, r], r), "most")
    total = te.compute((m,), lambda i: te.sum(te.exp(x[i, s] - most[i]), s), "total")
    return te.compute((m,), lambda i: most[i] + te.log(total[i]), "log_sum_exp")


@tuner.operator(shape=("m", "k"))
def log_softmax(m: Var, k: Var, dtype: str) -> PrimFunc:
    """The logarithm of each row's softmax."""
    x = te.placeholder((m, k), dtype, "x")
    offset = log_sum_exp(x)
    return te.create_prim_func([x, te.compute((m, k), lambda i, j: x[i, j] - offset[i], "y")])


@tuner.operator(shape=("m", "k"))
def cross_entropy(m: Var, k: Var, dtype: str) -> PrimFunc:
    """Each row's loss, in fp32."""
    x, target = te.placeholder((m, k), dtype, "x"), te.placeholder((m,), "int64", "target")
    offset = log_sum_exp(x)
    loss = te.compute((m,), lambda i: (offset[i] - x[i, target[i]]).astype("float32"), "loss")
    return te.create_prim_func([x, target, loss])


@tuner.operator(shape=("m", "vocab", "k"))
def scaled_embedding(m: Var, vocab: Var, k: Var, dtype: str) -> PrimFunc:
    """Rows of a table, times the square root of their width."""
    ids, table = te.placeholder((m,), "int64", "ids"), te.placeholder((vocab, k), dtype, "table")
    y = te.compute((m, k), lambda i, j: table[ids[i], j] * te.sqrt(k.astype(dtype)), "y")
    return te.create_prim_func([ids, table, y])


@tuner.operator(shape=("n", "h", "w"))
def average_pool(n: Var, h: Var, w: Var, dtype: str) -> PrimFunc:
    """The mean of each 2 x 2 square."""
    x = te.placeholder((n, h, w), dtype, "x")
    r, s = te.reduce_axis((0, 2), "r"), te.reduce_axis((0, 2), "s")
    shape = n, h // 2, w // 2
    y = te.compute(shape, lambda c, i, j: te.sum(x[c, 2 * i + r, 2 * j + s] / 4, [r, s]), "y")
    return te.create_prim_func([x, y])


def linear(x: te.Tensor, w: te.Tensor) -> te.Tensor:
    r = te.reduce_axis((0, x.shape[1]), "r")
    return te.compute((x.shape[0], w.shape[0]), lambda i, j: te.sum(x[i, r] * w[j, r], r), "linear")


@tuner.operator(shape=("m", "n", "k"))
def linear_gelu_add(m: Var, n: Var, k: Var, dtype: str) -> PrimFunc:
    """gelu(x @ w.T) + residual."""
    x, w = te.placeholder((m, k), dtype, "x"), te.placeholder((n, k), dtype, "w")
    residual, product = te.placeholder((m, n), dtype, "residual"), linear(x, w)
    y = te.compute((m, n), lambda i, j: (gelu(product[i, j]) + residual[i, j]).astype(dtype), "y")
    return te.create_prim_func([x, w, residual, y])


@tuner.operator(shape=("m", "n", "k"))
def gated_linear(m: Var, n: Var, k: Var, dtype: str) -> PrimFunc:
    """silu(x @ gate.T) * (x @ up.T)."""
    x = te.placeholder((m, k), dtype, "x")
    gate, up = (te.placeholder((n, k), dtype, name) for name in ("gate", "up"))
    g, u = linear(x, gate), linear(x, up)
    y = te.compute((m, n), lambda i, j: g[i, j] * te.sigmoid(g[i, j]) * u[i, j], "y")
    return te.create_prim_func([x, gate, up, y])
