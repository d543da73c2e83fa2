"""Workloads from a CSV or JSON file: one for each row, times the flags for what it leaves out."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tuner.files import json_values, read_text
from tuner.ops import OPERATORS, Operator, get_operator, size_names
from tuner.ops.core.parsing import parse_pairs
from tuner.ops.weights.sparse.patterns import DENSE
from tuner.workloads import tunableop
from tuner.workloads.entries import Entry, Request
from tuner.workloads.thousands import Record, refuse_split_numbers

Row = tuple[str, dict[str, Any]]  # where it is, and its cells by their canonical names

_OPTIONS = {name for op in OPERATORS.values() for name in op.options}
_SPELLINGS = {
    **{name.replace("_", ""): name for name in (*_OPTIONS, *size_names())},
    **dict.fromkeys(("dtype", "datatype", "precision", "indtype", "inputdtype"), "dtype"),
    "operator": "op", "pattern": "sparsity", "outputdtype": "out_dtype",
}  # fmt: skip
_MOST_TITLE_LINES = 100
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")  # and not a spreadsheet's error, such as #REF!


def entries(request: Request, name: str) -> Iterator[Entry]:
    path = Path(name).expanduser()
    text = read_text(path)
    is_json = re.match(r'\s*(\{\s*["}]|\[\s*([\[{"\]]|$))', text) or "json" in path.suffix.lower()
    ignored: dict[str, None] = {}
    count = 0
    rows = (_json_rows if is_json else _csv_rows)(path, text)
    if not is_json and tunableop.is_tunableop(text):
        rows = tunableop.rows(path, text, request.notes)
    for origin, row in rows:
        count += 1
        ignored |= dict.fromkeys(
            column for column in row if column and column not in _known_columns()
        )
        try:
            yield from _of_row(request, origin, row)
        except ValueError as error:
            raise ValueError(f"{origin}: {error}") from None
    if not count:
        raise ValueError(f"{path} lists no workloads")
    if ignored:
        request.notes.append(f"{path}: ignored {', '.join(itertools.islice(ignored, 20))}")


def _column(name: str) -> str:
    """Name a column as we do, whatever its case and however its words are joined."""
    word = re.sub(r"[\s-]+", "_", name.strip().lstrip("#").strip().lower())
    return _SPELLINGS.get(word.replace("_", ""), word)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    def items(value: Any) -> list[Any]:
        """Take the items of a list, of an object that holds one list, or a single item."""
        if isinstance(value, dict) and not _known_columns() & set(map(_column, value)) - {
            "op",
            "dtype",
        }:
            lists = [each for each in value.values() if isinstance(each, list)]
            shared = {key: each for key, each in value.items() if _column(key) in _known_columns()}
            if len(lists) == 1:
                return [shared | cells(item) for item in lists[0]]
        is_list = isinstance(value, list) and not (value and isinstance(value[0], int))
        return value if is_list else [value]

    def cells(item: Any) -> dict[str, Any]:
        return item if isinstance(item, dict) else {"shape": item}

    everything = (item for value in json_values(path, text) for item in items(value))
    for number, item in enumerate(everything, 1):
        yield f"{path}, item {number}", {_column(key): each for key, each in cells(item).items()}


def _csv_rows(path: Path, text: str) -> Iterator[Row]:
    """The header is the first line that names a shape, under any of the usual delimiters."""
    lines = list(io.StringIO(text, newline=None))

    def header_in(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
        names = list(map(_column, cells))
        sizes = size_names().intersection(names)
        return names if "shape" in names or len(sizes) > ("op" not in names) else []

    tries = (
        (at, delimiter, names)
        for delimiters in (",;\t|", " ")
        for at, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in delimiters
        if (names := header_in(line, delimiter))
    )
    at, delimiter, names = next(tries, (0, "", []))
    if not names:
        raise ValueError(f"{path} has no header line with a shape column, or sizes such as m,n,k")
    for name in _known_columns().intersection(names):
        if names.count(name) > 1:
            raise ValueError(f"{path}, line {at + 1}: there are two columns named {name}")
    reader = csv.reader(lines[at + 1 :], delimiter=delimiter, skipinitialspace=True)
    records, done = [], at + 1
    try:
        for raw in reader:
            first, done = done, at + 1 + reader.line_num
            cells = [cell.strip() for cell in raw]
            is_blank = not "".join(cells).strip("-: `") or _COMMENT.match(cells[0])
            if not is_blank and list(map(_column, cells)) != names:
                records.append(Record(f"{path}, line {done}", "".join(lines[first:done]), cells))
    except csv.Error as error:
        raise ValueError(f"{path}, line {at + 1 + reader.line_num}: {error}") from None
    refuse_split_numbers(names, records, delimiter)
    for origin, _, cells in records:
        if any(cells[len(names) :]):
            raise ValueError(f"{origin}: it has more cells than the header's {len(names)}")
        yield origin, dict(zip(names, cells, strict=False))


def _size(name: str, cell: Any) -> Any:
    """Read a size as spreadsheets write it: 4096, 4,096, 4 096, 4096.0 or 4.096E+03."""
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    if not isinstance(cell, str):
        return cell
    text = cell.strip().removeprefix("'")
    if re.fullmatch(r"[1-9]\d{0,2}([,.])000", text) and "." in text:
        raise ValueError(f"{name} is {text}, which may be thousands or decimals; write it plainly")
    if re.fullmatch(r"[1-9]\d{0,2}([,.'\s]\d{3})+", text):
        return re.sub(r"\D", "", text)
    if re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d{1,2})?", text):
        number = float(text.replace(",", "."))
        return int(number) if number.is_integer() else cell
    return cell


def _options(cell: Any) -> Mapping[str, Any]:
    if isinstance(cell, str):
        cell = json.loads(cell) if cell.startswith("{") else parse_pairs([cell], "option")
    if not isinstance(cell, dict):
        raise ValueError(f"options must be an object, or name=value words, not {cell!r}")
    return cell


def _operators(request: Request, row: Mapping[str, Any]) -> list[Operator]:
    """Use the row's operator, else those of -op, else the first that fits its sizes and dtype."""
    if "op" in row:
        return [op for op in [get_operator(row["op"])] if request.wants(op)]
    sizes, dtypes = size_names() & row.keys(), [row["dtype"]] if "dtype" in row else request.dtypes
    fitting = [op for op in OPERATORS.values() if not sizes or sizes <= set(op.size_names)]
    quantised = [op for op in fitting if dtypes and all(map(op.shorthand, dtypes))]
    if not (found := request.ops or (quantised or fitting)[:1]):
        raise ValueError(f"no operator has the sizes {', '.join(sorted(sizes))}; add a column op")
    return list(found)


def _of_row(request: Request, origin: str, cells: Mapping[str, Any]) -> Iterator[Entry]:
    row = {name: cell for name, cell in cells.items() if cell not in (None, "")}
    for op in _operators(request, row):
        shape, first = row.get("shape", row), op.size_names[0]
        shapes = [shape]
        if isinstance(shape, dict):
            named = {_column(name): cell for name, cell in shape.items()}
            own = named if shape is not row else {n: named[n] for n in op.size_names if n in named}
            sizes = {name: _size(name, cell) for name, cell in own.items()}
            shapes = [sizes] if first in sizes else [{first: m, **sizes} for m in request.rows]
            if lacking := [n for n in op.size_names if n not in (shapes or [sizes])[0]]:
                raise ValueError(f"{op.name} needs {', '.join(lacking)}")
        options = {name: row[name] for name in op.options if name in row}
        options |= _options(row.get("options", {}))
        dtypes = [row["dtype"]] if "dtype" in row else request.dtypes
        sparsities = [row["sparsity"]] if "sparsity" in row else request.sparsities
        for dtype, sparsity, each in itertools.product(
            dtypes or [op.defaults[request.target].dtype], sparsities or [DENSE], shapes
        ):
            yield Entry(op, each, dtype, options, sparsity, origin)


def _known_columns() -> set[str]:
    return {"op", "shape", "dtype", "sparsity", "options", *size_names(), *_OPTIONS}
