"""What `patch` decided about each module."""

import collections
from typing import NamedTuple

from torch import nn


class Verdict(NamedTuple):
    replacement: type | None  # the class whose methods take over; None leaves the module alone
    text: str  # what it now runs, or why it was left


class Report:
    """`replaced` and `left` map a module's name to what it now runs, or to why it was left.

    Modules for which fastlm has nothing, such as embeddings, are in neither.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._classes: dict[str, str] = {}

    def add(self, name: str, module: nn.Module, verdict: Verdict) -> None:
        (self.replaced if verdict.replacement else self.left)[name] = verdict.text
        self._classes[name] = type(module).__name__

    def __repr__(self) -> str:
        lines = []
        for heading, verdicts in (("replaced", self.replaced), ("left", self.left)):
            counts = collections.Counter((self._classes[name], text) for name, text in verdicts.items())
            lines.append(f"fastlm {heading} {len(verdicts)} module{'' if len(verdicts) == 1 else 's'}")
            lines += [f"{count:6} {kind}: {text}" for (kind, text), count in counts.items()]
        return "\n".join(lines)
