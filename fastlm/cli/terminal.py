"""The standard streams and exit statuses."""

import sys
from pathlib import Path
from typing import TextIO

from fastlm.text_files import decode_text, read_text

STANDARD_INPUT = "the standard input"
# A shell's status for a process that a signal ended.
INTERRUPTED = 128 + 2
PIPE_CLOSED = 128 + 13

# Models, checkpoints and prompts must not steer the terminal, so control characters are spelled out.
CONTROLS: dict[int, str | None] = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): None}


def read_input(file: str) -> str:
    """The text of a file, or for "-" of the standard input."""
    return decode_text(sys.stdin.buffer.read(), STANDARD_INPUT) if file == "-" else read_text(Path(file))


def write(text: str, stream: TextIO) -> None:
    print(text.translate(CONTROLS), end="", file=stream, flush=True)


def report(message: str) -> None:
    write(f"fastlm: {' '.join(message.splitlines())}\n", sys.stderr)


def show_progress(text: str) -> None:
    """On a terminal only, where the next line overwrites it."""
    if sys.stderr.isatty():
        print(text, end="\r", file=sys.stderr, flush=True)
