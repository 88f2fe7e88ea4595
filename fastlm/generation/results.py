"""What a caller gets, and how it is read from a sequence's tokens."""

from collections.abc import Iterator
from typing import NamedTuple

from fastlm.generation.sequence import FinishReason, Sequence
from fastlm.generation.text import TextStream
from fastlm.generation.tokenizer import Tokenizer


class _Chunk(NamedTuple):
    index: int  # type: ignore[assignment]  # hides tuple.index
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Chunk(_Chunk):
    """One token of the prompt at `index`. Only that prompt's last chunk has a finish reason."""

    logprobs: list[float] | None = None  # on request; an attribute, and no part of the tuple


class _Completion(NamedTuple):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason


class Completion(_Completion):
    """The new tokens alone. They include an end token or those of a stop string; the text has neither."""

    logprobs: list[float] | None = None  # on request; an attribute, and no part of the tuple


def join(chunks: list[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason is not None
    token_ids = [token for chunk in chunks for token in chunk.token_ids]
    completion = Completion("".join(chunk.text for chunk in chunks), token_ids, last.finish_reason)
    if last.logprobs is not None:
        completion.logprobs = [value for chunk in chunks for value in chunk.logprobs or ()]
    return completion


class Reader:
    """Follows one sequence in its caller's thread, while any thread may be adding to it."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer | None) -> None:
        request = sequence.request
        self._sequence = sequence
        self._length = sequence.given  # the tokens read
        self._text = TextStream(tokenizer, request.prompt, request.stop) if tokenizer else None

    def read(self) -> Iterator[Chunk]:
        """The chunks that are new. It closes the sequence at the last."""
        sequence = self._sequence
        error = sequence.error  # looked at first, so that the tokens before it are all there
        if sequence.limit == sequence.given:
            yield self._chunk("", [], "length")
        while not sequence.is_closed and self._length < len(sequence.tokens):
            token = sequence.tokens[self._length]
            self._length += 1
            reason = sequence.finish_reason(self._length)
            text = ""
            if self._text is not None:
                text = self._text.add(None if reason == "stop" else token, is_last=reason is not None)
                reason = "stop" if self._text.stopped else reason
            yield self._chunk(text, [token], reason)
        if error is not None and not sequence.is_closed:
            raise error

    def _chunk(self, text: str, token_ids: list[int], reason: FinishReason | None) -> Chunk:
        sequence = self._sequence
        chunk = Chunk(sequence.index, text, token_ids, reason)
        if sequence.request.logprobs:
            end = self._length - sequence.given
            chunk.logprobs = sequence.logprobs[end - len(token_ids) : end]
        if reason is not None:
            sequence.is_closed = True
        return chunk
