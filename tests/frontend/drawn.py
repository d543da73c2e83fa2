"""Random declarations, each with a NumPy function that computes the same."""

import math
import random

import numpy as np
from tvm import te

_erf = np.vectorize(math.erf, otypes=[float])
UNARY = [
    (te.tanh, np.tanh),
    (te.abs, np.abs),
    (te.erf, _erf),
    (te.sin, np.sin),
    (te.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    (lambda x: te.exp(-x * x), lambda x: np.exp(-x * x)),
    (lambda x: te.log(1 + x * x), lambda x: np.log(1 + x * x)),
    (lambda x: te.rsqrt(0.5 + x * x), lambda x: (0.5 + x * x) ** -0.5),
    (lambda x: te.if_then_else(x > 0, x, x / 8), lambda x: np.where(x > 0, x, x / 8)),
]
BINARY = [
    (lambda a, b: a + b,) * 2,
    (lambda a, b: a - b,) * 2,
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a / (1 + b * b),) * 2,
    (te.max, np.maximum),
    (te.min, np.minimum),
]
KINDS = ("map", "rows", "product", "gated", "general")


class Drawn:
    """Each value is an m x n tensor of TensorIR, with a function of the arrays that gives it."""

    def __init__(self, seed):
        self.seed, self.kind = seed, KINDS[seed % len(KINDS)]

    def declare(self, m, n, k, dtype):
        self._draw, self._shape = random.Random(self.seed), (m, n)
        shapes = {"x": (m, k), "w": (n, k), "v": (n, k), "a": (m, n), "row": (m,), "column": (n,)}
        self._given = {name: te.placeholder(shape, dtype, name) for name, shape in shapes.items()}
        self._given |= {"ids": te.placeholder((m,), "int32", "ids"), "c": te.var("c", "float32")}
        self.names, self._sizes = {}, {"m": m, "n": n, "k": k}
        values = getattr(self, f"_{self.kind}")()
        if self.kind not in ("product", "gated"):
            self.names |= dict.fromkeys(["x", "w"])  # they give the sizes
        self.functions = [function for _, function in values]
        types = [dtype, "float32"]
        results = [self._cast(t, to) for (t, _), to in zip(values, types, strict=False)]
        return te.create_prim_func([*map(self._given.get, self.names), *results])

    def _cast(self, tensor, dtype):
        return self._map_of(lambda i, j: tensor[i, j].astype(dtype))

    def _use(self, name):
        self.names[name] = None
        return self._given[name]

    def _map_of(self, element):
        return te.compute(self._shape, element)

    def _leaf(self, plain=False):
        (_, n), use = self._shape, self._use
        leaves = [
            (lambda i, j: use("a")[i, j], lambda g: g["a"]),
            (lambda i, j: use("row")[i], lambda g: g["row"][:, None]),
            (lambda i, j: use("column")[j] * use("c"), lambda g: g["column"] * g["c"]),
            (lambda i, j: use("a")[use("ids")[i], j], lambda g: g["a"][g["ids"]]),
            (lambda i, j: use("a")[i, n - 1 - j], lambda g: g["a"][:, ::-1]),
            (
                lambda i, j: use("a")[i, (j + n // 2) % n],
                lambda g: np.roll(g["a"], -(g["a"].shape[1] // 2), 1),
            ),
            (
                lambda i, j: use("column")[j // 2],
                lambda g: g["column"].repeat(2)[: len(g["column"])],
            ),
        ]
        element, function = self._draw.choice(leaves[:3] if plain else leaves)
        return self._map_of(lambda i, j: element(i, j).astype("float32")), function

    def _unary(self, value):
        (tensor, function), (ours, its) = value, self._draw.choice(UNARY)
        return self._map_of(lambda i, j: ours(tensor[i, j])), lambda g: its(function(g))

    def _binary(self, first, second):
        (a, f), (b, h), (ours, its) = first, second, self._draw.choice(BINARY)
        return self._map_of(lambda i, j: ours(a[i, j], b[i, j])), lambda g: its(f(g), h(g))

    def _mixed(self, value, plain=False):
        for _ in range(self._draw.randint(1, 3)):
            is_unary = self._draw.random() < 0.5
            value = self._unary(value) if is_unary else self._binary(value, self._leaf(plain))
        return value

    def _reduced(self, value, axis):
        """A row's or a column's mean, maximum or minimum, in each of its elements."""
        (tensor, function), r = value, te.reduce_axis((0, self._shape[axis]))
        ours, its = self._draw.choice([(te.sum, np.mean), (te.max, np.max), (te.min, np.min)])
        total = te.compute(
            (self._shape[1 - axis],), lambda at: ours(tensor[(at, r) if axis else (r, at)], r)
        )
        count = self._shape[axis] if ours is te.sum else 1

        def whole(g):
            return its(
                np.broadcast_to(function(g), (len(g["x"]), len(g["w"]))), axis, keepdims=True
            )

        return self._map_of(lambda i, j: total[i if axis else j] / count), whole

    def _stencil(self, value):
        (tensor, function), (m, n) = value, self._shape

        def element(i, j):
            left = te.if_then_else(j > 0, tensor[i, j - 1], 0.0)
            return left + te.if_then_else(te.all(i + 1 < m, j + 2 < n), tensor[i + 1, j + 2], 0.0)

        def whole(g):
            padded = np.pad(
                np.broadcast_to(function(g), (len(g["x"]), len(g["w"]))), ((0, 1), (1, 2))
            )
            return padded[:-1, :-3] + padded[1:, 3:]

        return self._map_of(element), whole

    def _linear(self, name):
        x, w, r = self._use("x"), self._use(name), te.reduce_axis((0, self._sizes["k"]))
        term = lambda i, j: te.sum(x[i, r].astype("float32") * w[j, r].astype("float32"), r)  # noqa: E731
        return te.compute(self._shape, term), lambda g: g["x"] @ g[name].T

    def _map(self):
        first = self._mixed(self._leaf())
        return [first, self._mixed(first)]

    def _rows(self):
        first = value = self._mixed(self._leaf())
        for _ in range(self._draw.randint(1, 2)):
            value = self._binary(first, self._reduced(self._mixed(value), 1))
        return [self._mixed(value), first]

    def _product(self):
        return [self._mixed(self._linear("w"), plain=True)]

    def _gated(self):
        return [
            self._mixed(self._binary(self._unary(self._linear("w")), self._linear("v")), plain=True)
        ]

    def _general(self):
        first = self._stencil(self._mixed(self._leaf()))
        value = self._binary(first, self._reduced(first, 0))
        return [self._binary(self._stencil(value), self._reduced(value, self._draw.randrange(2)))]
