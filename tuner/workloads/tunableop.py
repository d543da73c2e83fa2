"""The GEMMs in a file of PyTorch's TunableOp, which has no header and names them as BLAS does."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_KIND = re.compile(r"^\W*(\w+)TunableOp_(\w+)_([NT][NT])\W+(\w*)", re.IGNORECASE)
_SIZES = re.compile(r"[nt][nt]_(\d+)_(\d+)_(\d+)(_\w*)?")
_SCALED = re.compile(r"float8_e4m3\w*?_float8_e4m3[a-z]*_(\w+)")  # and the result's type


def is_tunableop(text: str) -> bool:
    return any(map(_KIND.match, text.splitlines()))


def rows(path: Path, text: str, notes: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the products that are laid out as a linear layer's, and note any others."""
    others = []
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith("#") or "tunableop_" not in line.lower():
            continue
        origin, found = f"{path}, line {number}", _KIND.match(line.lower())
        if not found or not (sizes := _SIZES.fullmatch(found[4])):
            raise ValueError(f"{origin}: it must start like GemmTunableOp_Half_TN,tn_4096_64_512")
        kind, dtype, layout, _ = found.groups()
        n, m, k, rest = sizes.groups("")  # BLAS is column-major, so the weight's rows come first
        row = {"op": "gemm", "m": m, "n": n, "k": k, "dtype": dtype, "bias": kind == "gemmandbias"}
        if dtype == "tf32":
            row |= {"dtype": "fp32", "allow_tf32": True}
        elif scaled := _SCALED.fullmatch(dtype):
            row |= {"dtype": "fp8", "out_dtype": scaled[1]}
            row |= dict.fromkeys(("x_scale", "w_scale"), "row" if "_rw_1" in rest else "tensor")
            row["bias"] = "_bias_" in rest and "_bias_none" not in rest
        if layout == "tn" and kind in ("gemm", "gemmandbias", "scaledgemm"):
            yield origin, row
        else:
            others.append(number)
    if others:
        notes.append(
            f"{path}: left out {len(others)} batched or not TN, from line {others[0]};"
            " gemm is one product, x @ w.T"
        )
