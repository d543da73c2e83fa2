"""Tables fit the terminal, and lose nothing."""

import fcntl
import os
import pty
import re
import struct
import termios
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

from tests.helpers import GEMM, start
from tests.records import store_race
from tuner.ops.weights.sparse.patterns import PATTERNS
from tuner.reports.tables import layout

H100 = ("--device", "h100")
COMMANDS = [
    ("ops",),
    ("db", "best", *H100, "-op", "attention,paged_attention", "--shape", "batch=16"),
    ("db", "best"),
    ("db", "best", "--pivot", "sparsity"),
    ("db", "show", "--sparsity", "6:8"),
    ("explain", *H100, "--shape", "64x4096x4096"),
    ("search", "--model", "qwen2.5-7b", "--m=16384", "--via=patch", "--target=cuda", "--dry-run"),
]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_narrow_table_has_every_figure_of_a_wide_one(run, db, monkeypatch, command):
    monkeypatch.delenv("TUNER_TABLES")
    for pattern in ("dense", *PATTERNS) * (len(command) > 1):
        workload = GEMM.workload((64, 4096, 4096), "bf16", {"bias": True}, pattern)
        store_race(db, workload, 12.5 if pattern == "dense" else 9.25, 12345.6)
    figures = {}
    for columns in (60, 80, 120, 1000):
        monkeypatch.setenv("COLUMNS", str(columns))
        text = run(*command).out
        assert max(map(len, text.splitlines())) <= columns
        words = (word.removesuffix(":") for word in text.split())
        figures[columns] = {word for word in words if any(map(str.isdigit, word))}
    assert figures[60] == figures[80] == figures[120] == figures[1000] != set()


@pytest.mark.parametrize("room", range(40, 80))
def test_a_long_formula_breaks_between_its_terms(room):
    formula = "formula=((s0:=(c0*(q*rsqrt(mean(q*q)+1e-06))))*t0+cat(-s0[64:128],s0[0:64])*t1,k*t0)"
    lines, terms = layout.wrapped(formula, room), re.compile(r"[^\s,()*/+=]+").findall
    assert "".join(lines) == formula
    assert max(map(len, lines)) <= room
    assert terms("\n".join(lines)) == terms(formula)


def test_the_width_is_the_terminals_and_else_a_logs(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    plain = {"TERM": "dumb"}
    in_terminal, piped = (start("-m", "tuner", "ops", env=plain, stdout=to) for to in (theirs, -1))
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    in_terminal.communicate()
    assert 70 < max(map(len, shown.decode().splitlines())) <= 80
    assert 100 < max(map(len, piped.communicate()[0].splitlines())) <= 120


words = st.lists(st.text("abc123", min_size=1, max_size=20), min_size=1, max_size=8).map(" ".join)


@given(st.lists(st.tuples(st.booleans(), words), min_size=1, max_size=12), st.integers(40, 200))
def test_any_row_fits_and_keeps_its_words(cells, room):
    numeric = [is_number for is_number, _ in cells]
    row = [text.split()[0] if is_number else text for is_number, text in cells]
    head, body = layout.fitted(["some title"] * len(row), numeric, [row], room)
    assert max(map(len, head + body)) <= room
    assert [w for w in " ".join(body).split() if w not in ("some", "title:")] == " ".join(
        row
    ).split()
