"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from tuner.cli import terminal
from tuner.ops import OPERATORS
from tuner.schedules.toolchain.checks import has_tvm
from tuner.search_db import Database, DatabaseError, database_path
from tuner.workloads.filters import Filter

Text = str | None
Texts = list[str] | None


def flag(name: str, metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(*name.split(), metavar=metavar, help=help, **limits)


Ops = Annotated[Texts, flag("-op --op", "NAME", "Operator; see `tuner ops`. Repeats.")]
Shapes = Annotated[Texts, flag("--shape", "SIZES", "MxNxK, or name=value,... Repeats.")]
Dtypes = Annotated[Texts, flag("--dtype", "LIST", "Types of the activations, such as bf16,fp16.")]
Sparsities = Annotated[Texts, flag("--sparsity", "LIST", "Of the weight, such as dense,2:4,6:8.")]
Options = Annotated[Texts, flag("--option", "NAME=VALUE", "Such as bias=true. Repeats.")]
Target = Annotated[Text, flag("--target", "cuda|cpu", "Default: cuda if there is a GPU.")]
AnyTarget = Annotated[Text, flag("--target", "cuda|cpu", "Default: both.")]
DeviceName = Annotated[Text, flag("--device", "TEXT", "Part of a name, such as h100.")]
Rows = Annotated[Texts, flag("--m", "LIST", "Rows, or tokens: 1,64,4096.")]
Layers = Annotated[Texts, flag("--layers", "LIST", "Of a model, such as qkv,o,gate_up,down.")]
Ranks = Annotated[int, flag("--tp", "N", "Tensor-parallel ranks.", min=1)]
Via = Annotated[
    Texts, flag("--via", "LIST", "How the model is run: patch, compile (the defaults), vllm.")
]
Jobs = Annotated[int | None, flag("--jobs", "N", "Compiler processes.")]
Backends = Annotated[
    Texts,
    flag(
        "--backend",
        "LIST",
        "tvm (generated), cublaslt, cusparselt, cudnn, flash, onednn, torch. Default: all.",
    ),
]
Db = Annotated[Text, flag("--db", "PATH", "Default: TUNER_DB, else the user's data folder.")]
Format = Annotated[str, typer.Option("--format", metavar="table|json|csv|markdown")]


class WorkloadFlags(NamedTuple):
    op: Ops = None
    shape: Shapes = None
    dtype: Dtypes = None
    sparsity: Sparsities = None
    option: Options = None


Workloads = Annotated[WorkloadFlags, WorkloadFlags]


def as_filter(given: Workloads, target: AnyTarget = None, device: DeviceName = None) -> Filter:
    op, shape, dtype, sparsity, option = given
    return Filter.parse(op, shape, dtype, option, target, device, sparsity)


def chosen_database(context: typer.Context, db: Db = None) -> Path:
    """`--db` may come before the command or after it."""
    path = database_path(db or context.find_root().params["db"])
    # A command that needs the database says itself why that cannot be read.
    with suppress(DatabaseError, OSError), Database(path, wait_s=0, serving=True) as database:
        if (unknown := sorted({*database.operators()} - OPERATORS.keys())) and has_tvm():
            terminal.note(
                f"not loaded: {', '.join(unknown)}. To tune, build, check or select those"
                " workloads, name the module that declares them in TUNER_PLUGINS"
            )
    return path


Wanted = Annotated[Filter, as_filter]
DatabasePath = Annotated[Path, chosen_database]


def expanded(command: Callable[..., Any]) -> Callable[..., Any]:
    """Let a command take a group of flags as one parameter, which Typer cannot do.

    A parameter of type `Annotated[T, make]` becomes the flags of `make`, and is given its result.
    """
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if callable(make := getattr(parameter.annotation, "__metadata__", [None])[0]):
            groups[name] = expanded(make)
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command, updated=())
    def run(**given: Any) -> Any:
        for name, group in groups.items():
            given[name] = group(**{flag: given.pop(flag) for flag in group.__annotations__})
        return command(**given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def existing(path: Path) -> Path:
    """Refuse a missing database, where finding nothing to do would hide a mistyped path."""
    if not path.exists():
        raise ValueError(f"the database {path} does not exist; `tuner search` makes one")
    return path
