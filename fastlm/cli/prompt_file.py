"""A file of prompts: a prompt a line, or JSON Lines. Every error names its line."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastlm.cli.terminal import STANDARD_INPUT, read_input
from fastlm.generation import Generator
from fastlm.generation.generator import Chunks
from fastlm.generation.request import Options, check_option

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
OPTIONS = tuple(name for name in Options.__annotations__ if name != "logits_processors")


class Entry(NamedTuple):
    line: int
    fields: dict[str, Any]  # "prompt" or "messages", any options, and whatever else the line holds
    options: dict[str, Any]  # each of OPTIONS: the line's own, or else the command's


class PromptFile:
    """`form` is "lines" or "jsonl", or None to go by the file's name. Blank lines are skipped."""

    def __init__(self, file: str, form: str | None, options: dict[str, Any]) -> None:
        self._source = STANDARD_INPUT if file == "-" else file
        is_json = form == "jsonl" if form else file.lower().endswith(JSON_SUFFIXES)
        self.entries: list[Entry] = []
        for line, text in enumerate(read_input(file).split("\n"), 1):
            if text.strip():
                with self._naming(line):
                    fields = _json_fields(text) if is_json else {"prompt": text}
                    self.entries.append(Entry(line, fields, _own_options(options, fields, len(self.entries))))
        if not self.entries:
            raise ValueError(f"{self._source} holds no prompt")

    def other_fields(self) -> list[str]:
        names = {name for entry in self.entries for name in entry.fields}
        return sorted(names - {"prompt", "messages", *OPTIONS})

    def stream(self, generator: Generator) -> Chunks:
        """Checks all the prompts at once. A chunk's index is that of its entry."""
        prompts = []
        for line, fields, _ in self.entries:
            with self._naming(line):
                prompts.append(
                    generator.chat_prompt(fields["messages"]) if "messages" in fields else fields["prompt"]
                )
        columns: Any = {name: [entry.options[name] for entry in self.entries] for name in OPTIONS}
        try:
            return generator.stream(prompts, **columns)
        except (TypeError, ValueError):
            # Each is tried alone, to find the line. A stream computes nothing until it is read.
            for prompt, entry in zip(prompts, self.entries, strict=True):
                with self._naming(entry.line):
                    generator.stream(prompt, **entry.options)
            raise

    @contextlib.contextmanager
    def _naming(self, line: int) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._source}, line {line}: {error}") from error


def _json_fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False)  # it is copied to the result, which must be valid JSON
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{getattr(error, 'msg', error)}; expected a JSON value on each line") from error
    if isinstance(fields, str):
        return {"prompt": fields}
    if not isinstance(fields, dict) or ("prompt" in fields) == ("messages" in fields):
        raise ValueError('expected a string, or an object with either "prompt" or "messages"')
    if not isinstance(fields.get("prompt", ""), str):
        raise ValueError(f"the prompt is {fields['prompt']!r:.40}; expected a string")
    return fields


def _own_options(options: dict[str, Any], fields: dict[str, Any], index: int) -> dict[str, Any]:
    """As in the Generator, prompt i gets seed + i, which wraps round."""
    seed = None if options["seed"] is None else (options["seed"] + index) % 2**64
    own = {name: check_option(name, fields[name]) for name in OPTIONS if fields.get(name) is not None}
    return options | {"seed": seed} | own
