"""Turn a user's file into text."""


def as_text(name: str, data: bytes) -> str:
    """Decode UTF-8, UTF-16 or a code page, and drop any byte-order mark."""
    import chardet

    if not (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]):
        raise ValueError(f"{name} is not text; save a spreadsheet as CSV")
    return data.decode(encoding, "replace")
