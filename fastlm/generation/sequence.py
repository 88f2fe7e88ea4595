"""A request under way: its tokens, its pages, and the decision that it has finished."""

from typing import Literal, NamedTuple

from fastlm.generation.request import Request
from fastlm.generation.text import TextStream
from fastlm.generation.tokenizer import Tokenizer

# An end token or a stop string; max_new_tokens; the end of the model's context.
FinishReason = Literal["stop", "length", "context"]


class Chunk(NamedTuple):
    """What one step added to the prompt at `index`. Only that prompt's last chunk has a finish reason."""

    index: int  # type: ignore[assignment]  # hides tuple.index
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Sequence:
    def __init__(self, index: int, request: Request, context: int, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.request = request
        self.tokens = list(request.prompt)
        self.pages: list[int] = []
        self.produced = 0
        # The last token is never fed back, so it needs no position.
        self.remaining = min(request.max_new_tokens, context + 1 - len(request.prompt))
        self.finish_reason: FinishReason | None = None if self.remaining else "length"
        self._text = TextStream(tokenizer, request.prompt, request.stop) if tokenizer else None

    def accept(self, token: int) -> Chunk:
        if token < 0:
            raise RuntimeError(
                f"the logits for new token {self.produced} of prompt {self.index} are NaN or infinite: "
                "the weights are damaged, or the model overflows in this dtype"
            )
        self.tokens.append(token)
        self.produced += 1
        self.remaining -= 1
        is_end = token in self.request.end_tokens
        if is_end:
            self.finish_reason = "stop"
        elif not self.remaining:
            self.finish_reason = "length" if self.produced == self.request.max_new_tokens else "context"
        text = ""
        if self._text is not None:
            text = self._text.add(None if is_end else token, is_last=self.finish_reason is not None)
            if self._text.stopped:
                self.finish_reason = "stop"
        return Chunk(self.index, text, [token], self.finish_reason)
