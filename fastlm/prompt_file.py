"""Reads a file of prompts: a prompt a line, or JSON Lines."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastlm.generation.request import Options

OPTIONS = tuple(name for name in Options.__annotations__ if name != "logits_processors")


class Entry(NamedTuple):
    line: int
    fields: dict[str, Any]  # "prompt" or "messages", any options, and whatever else the line holds


def read_entries(text: str, source: str, is_json: bool) -> list[Entry]:
    """Blank lines are skipped."""
    if "\0" in text:
        raise ValueError(f"{source} holds NUL characters, as UTF-16 or a binary file does; save it as UTF-8")
    entries = list(_entries(text, source, is_json))
    if not entries:
        raise ValueError(f"{source} holds no prompt")
    return entries


def _entries(text: str, source: str, is_json: bool) -> Iterator[Entry]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line) if is_json else line
            json.dumps(fields, allow_nan=False)  # it is copied to the result, which must be valid JSON
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise ValueError(
                f"{source}, line {number}: {reason}; expected a JSON value on each line"
            ) from error
        if isinstance(fields, str):
            fields = {"prompt": fields}
        if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
            raise ValueError(
                f'{source}, line {number}: expected a string, or an object with either "prompt" or "messages"'
            )
        if not isinstance(fields.get("prompt", ""), str):
            raise ValueError(
                f"{source}, line {number}: the prompt is {fields['prompt']!r:.40}; expected a string"
            )
        yield Entry(number, fields)
