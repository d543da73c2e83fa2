"""Turn a user's file into text."""


def as_text(name: str, data: bytes) -> str:
    """Decode UTF-8, UTF-16 or a Windows code page, and drop any byte-order mark."""
    from charset_normalizer import from_bytes

    if (match := from_bytes(data).best()) is None or "\0" in str(match):
        raise ValueError(f"{name} is not text; save a spreadsheet as CSV")
    return str(match)
