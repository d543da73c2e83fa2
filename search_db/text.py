"""Turn a user's file into text."""

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp932", "cp949", "cp950", "gb18030", "latin_1"]


def as_text(name: str, data: bytes) -> str:
    """Decode UTF-8, UTF-16 or a Windows code page, and drop any byte-order mark."""
    from charset_normalizer import from_bytes

    # The library ranks readings by how much they look like prose, which a table does not. So it
    # may rule none out by its looks, and valid UTF-8 goes first.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100)
    texts = (match for match in matches if "\0" not in str(match))
    if (best := max(texts, key=lambda match: match.encoding == "utf_8", default=None)) is None:
        raise ValueError(f"{name} is not text; save a spreadsheet as CSV")
    return str(best)
