"""The frequencies of rotary position embeddings."""

from dataclasses import dataclass

from fastlm.models.settings import Settings


@dataclass(frozen=True)
class RotaryConfig:
    """Frequencies are theta ** (-2i / head size), slowed by `factor`.

    With an `original_context` (Llama 3), only those that turn fewer than `low_turns` times within it are
    slowed in full, and those that turn more than `high_turns` times are left alone.
    """

    theta: float = 10000.0
    factor: float = 1.0
    original_context: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    def __post_init__(self) -> None:
        fields = Settings(vars(self), "RotaryConfig")
        for name in ("theta", "factor", "low_turns", "high_turns"):
            fields.number(name)
        if self.original_context is not None:
            fields.integer("original_context")
        if self.high_turns <= self.low_turns:
            raise fields.error("high_turns", f"more than low_turns ({self.low_turns})")
