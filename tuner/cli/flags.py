"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.search_db import database_path

Ops = Annotated[
    list[str] | None,
    typer.Option("-op", "--op", metavar="NAME", help="Operator; see `tuner ops`. Repeats."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SIZES", help="MxNxK, or name=value,... Repeats."),
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="LIST", help="Types of the activations, such as bf16,fp16."),
]
Sparsities = Annotated[
    list[str] | None,
    typer.Option("--sparsity", metavar="LIST", help="Of the weight, such as dense,2:4,6:8."),
]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", metavar="NAME=VALUE", help="Such as bias=true. Repeats."),
]
Target = Annotated[
    str | None,
    typer.Option("--target", metavar="cuda|cpu", help="Default: cuda if there is a GPU."),
]
AnyTarget = Annotated[
    str | None, typer.Option("--target", metavar="cuda|cpu", help="Default: both.")
]
DeviceName = Annotated[
    str | None, typer.Option("--device", metavar="TEXT", help="Part of a name, such as h100.")
]
Jobs = Annotated[int | None, typer.Option("--jobs", metavar="N", help="Compiler processes.")]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="LIST",
        help="tvm (generated), cublaslt, cusparselt, cudnn, flash, onednn, torch. Default: all.",
    ),
]
Db = Annotated[
    str | None,
    typer.Option("--db", metavar="PATH", help="Default: TUNER_DB, else the user's data folder."),
]
Format = Annotated[str, typer.Option("--format", metavar="table|json|csv|markdown")]


def chosen_database(context: typer.Context, db: str | None) -> Path:
    """`--db` may come before the command or after it."""
    return database_path(db or context.find_root().params["db"])


def existing(path: Path) -> Path:
    """For the commands that would only hide a mistyped path by finding nothing to do."""
    if not path.exists():
        raise ValueError(f"the database {path} does not exist; `tuner search` makes one")
    return path
