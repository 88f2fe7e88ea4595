"""Typed access to a checkpoint's JSON files."""

import reprlib
import sys
from collections.abc import Mapping
from typing import Any

# Above any real size or context, and small enough that the bytes of a matrix can be counted in 64 bits.
MAX_SIZE = 1 << 28


class Settings:
    """A JSON object whose errors name the file and the key. A null counts as a key left out."""

    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{source} holds {reprlib.repr(values)}; expected a JSON object")
        self.values = values
        self.source = source

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def error(self, key: str, expected: str) -> ValueError:
        found = "missing" if self.get(key) is None else reprlib.repr(self.get(key))
        return ValueError(f"{self.source}: {key} is {found}; expected {expected}")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.error(key, f"an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, positive: bool = True) -> float:
        value = self.get(key, default)
        is_in_range = type(value) in (int, float) and 0 <= value <= sys.float_info.max
        if not is_in_range or (positive and value == 0):
            raise self.error(key, "a number above 0" if positive else "a number of at least 0")
        return float(value)

    def probability(self, key: str, default: float | None = None) -> float:
        value = self.number(key, default, positive=False)
        if value >= 1:
            raise self.error(key, "a number in [0, 1)")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def choice(
        self, key: str, choices: Mapping[str, Any] | tuple[str, ...], default: str | None = None
    ) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"one that fastlm supports: {', '.join(choices)}")
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        """One id, several or none. Some checkpoints write -1 for none."""
        value = self.get(key, [])
        ids = value if isinstance(value, list | tuple) else [value]
        if any(type(token) is not int for token in ids):
            raise self.error(key, "a token id or a list of them")
        return tuple(token for token in ids if token >= 0)

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.source}: {key}")
