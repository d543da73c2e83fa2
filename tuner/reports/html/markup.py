"""HTML elements and tables. MarkupSafe escapes all text that is not `Markup` already."""

from collections.abc import Iterable, Sequence

from markupsafe import Markup, escape

from tuner.reports.tables.formats import Column, Row, cells

FILTERS = ("device", "op", "dtype", "sparsity")
_WORDS = ("layers", "options", "rival", "winner")  # the columns that may take several lines


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An attribute `data_x` is written `data-x`, and `class_` is `class`. None is left out."""
    written = Markup().join(
        Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value)
        for key, value in attributes.items()
        if value is not None
    )
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, Markup().join(map(escape, children)))


def filtered_by(row: Row, names: Iterable[str] = FILTERS) -> dict[str, object]:
    """Return the attributes that the page's filters read."""
    return {"data_item": "", **{f"data_{name}": row[name] for name in names if name in row}}


def table(columns: Sequence[Column], rows: Sequence[Row]) -> Markup:
    """A row's `tone` becomes its class."""
    device = [Column("device", "device")] * (len({row["device"] for row in rows}) > 1)
    columns, lines = cells([*device, *columns], rows)
    kinds = ["number" if c.number else "words" if c.title in _WORDS else None for c in columns]
    head = tag("tr", *(tag("th", c.title, class_=k) for c, k in zip(columns, kinds, strict=True)))
    body = (
        tag(
            "tr",
            *(tag("td", text, class_=k) for text, k in zip(line, kinds, strict=True)),
            class_=row.get("tone"),
            **filtered_by(row),
        )
        for row, line in zip(rows, lines, strict=True)
    )
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scroll")
