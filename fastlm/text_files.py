"""How the bytes of a user's or a checkpoint's file become text."""

import io
from pathlib import Path


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))


def decode_text(data: bytes, source: str) -> str:
    """UTF-8 without its byte-order mark, and with any kind of line ending as a newline."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source} is not UTF-8 (line {line}: {error.reason}); save it as UTF-8") from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"{source}, line {line}: a NUL character, as in UTF-16 or a binary file; save it as UTF-8"
        )
    return text
