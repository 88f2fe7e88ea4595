"""Turns tokens into text as they arrive, in whole characters and short of any stop string."""

from fastlm.generation.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
LONGEST_LEAD = 8


class TextStream:
    """A token's text depends on its neighbours, so new tokens are decoded after a lead of earlier ones."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._lead: list[int] = []
        self._lead_size = 0  # in characters
        self._undecoded: list[int] = []
        self._taken = 0  # characters of the undecoded tokens that were whole, and have been passed on
        self._held = ""  # may be the start of a stop string
        self._follow(prompt)

    def add(self, token: int | None, *, is_last: bool) -> str:
        """The text that is now certain."""
        if token is not None and token not in self._tokenizer.special_ids:
            self._undecoded.append(token)
        text = self._held + self._decode(is_last)
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)]
        certain = len(text) if is_last else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _decode(self, is_last: bool) -> str:
        if not self._undecoded:
            return ""
        tokens = self._lead + self._undecoded
        text = self._tokenizer.decode(tokens)[self._lead_size + self._taken :]
        whole = text if is_last else text.rstrip(REPLACEMENT)
        if text and whole == text:
            self._follow(tokens)
        else:
            self._taken += len(whole)
        return whole

    def _follow(self, tokens: list[int]) -> None:
        """Takes as the lead the shortest end of `tokens` that is some text and only whole characters."""
        self._lead, self._lead_size, self._undecoded, self._taken = [], 0, [], 0
        for count in range(1, min(len(tokens), LONGEST_LEAD) + 1):
            text = self._tokenizer.decode(tokens[-count:])
            if text and REPLACEMENT not in (text[0], text[-1]):
                self._lead, self._lead_size = tokens[-count:], len(text)
                return

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (
            start
            for stop in self._stops
            for start in range(max(0, len(text) - len(stop) + 1), len(text))
            if stop.startswith(text[start:])
        )
        return min(starts, default=len(text))
