"""What the scheduler works on: a sequence to continue, or one to score.

A job's `tokens` and `logprobs` are the truth, and each grows in one indivisible operation. All else can be
rebuilt from them, wherever an interrupt strikes.
"""

from collections import deque
from typing import Literal

from fastlm.generation.drafts import Drafter
from fastlm.generation.request import Request

# An end token or a stop string; max_new_tokens; the end of the model's context.
FinishReason = Literal["stop", "length", "context"]


class Job:
    """Its last token is never fed to the model, so it needs no place in the cache."""

    def __init__(self, name: str, tokens: list[int], given: int, limit: int) -> None:
        self.name = name
        self.tokens = list(tokens)
        self.given = given  # the tokens of the prompt
        self.limit = limit  # the most tokens that it may come to
        self.logprobs: list[float] = []  # of the tokens after the prompt
        self.pages: list[int] = []
        self.cached = 0  # the tokens whose keys and values are in those pages
        self.error: Exception | None = None
        self.is_closed = False  # its reader wants no more
        self.news: deque[Job] = deque()  # its reader's, where it appears whenever it has changed

    @property
    def is_done(self) -> bool:
        raise NotImplementedError

    @property
    def reusable(self) -> int:
        """The tokens that need not pass through the model if the cache has them."""
        return len(self.tokens) - 1

    @property
    def unfed(self) -> int:
        return len(self.tokens) - 1 - self.cached


class Scoring(Job):
    """Wants the log-probabilities of tokens[given:], where `given` is at least 1."""

    def __init__(self, name: str, tokens: list[int], given: int) -> None:
        super().__init__(name, tokens, given, len(tokens))

    @property
    def is_done(self) -> bool:
        return self.is_closed or self.error is not None or self.given + len(self.logprobs) == self.limit

    @property
    def reusable(self) -> int:
        return self.given + len(self.logprobs) - 1


class Sequence(Job):
    def __init__(self, name: str, index: int, request: Request, context: int) -> None:
        given = len(request.prompt)
        super().__init__(name, request.prompt, given, min(given + request.max_new_tokens, context + 1))
        self.index = index
        self.request = request
        self.drafter = Drafter()

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def is_done(self) -> bool:
        return self.is_closed or self.error is not None or self.finish_reason(len(self.tokens)) is not None

    def finish_reason(self, length: int) -> FinishReason | None:
        """Why it ends after so many of its tokens, if it does. Stop strings are its reader's business."""
        if length > self.given and self.tokens[length - 1] in self.request.end_tokens:
            return "stop"
        if length < self.limit:
            return None
        return "length" if length - self.given == self.request.max_new_tokens else "context"

    def accept(self, token: int, logprob: float | None) -> None:
        produced = len(self.tokens) - self.given
        if token < 0:
            self.error = RuntimeError(
                f"the logits for new token {produced} of {self.name} are NaN or infinite: the weights are "
                "damaged, the model overflows in this dtype, or a logits processor left no token"
            )
            return
        if logprob is not None:
            self.logprobs[produced:] = [logprob]
        self.tokens.append(token)
        self.cached = len(self.tokens) - 1
