"""Runs decode steps, with the host ahead of the device.

The sequences on the host are the truth. A step's tensors are a copy that is loaded for a run of steps, and
loaded again when the batch changes.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fastlm import backends
from fastlm.generation.queues import Queue, power_of_two
from fastlm.generation.sequence import Sequence
from fastlm.generation.shared_pages import SharedPages
from fastlm.generation.step import DecodeStep, StepShape
from fastlm.models import Transformer

# A CPU step is bound by reading the weights, and takes up to so many rows at little more cost.
SPECULATED_ROWS = 16
LEAST_WIDTH = 4

Download = Callable[[], list[Any]]


class CapturedStep(NamedTuple):
    step: DecodeStep
    run: Callable[[], Tensor]


@dataclass
class Run:
    """No sequence can reach its limit before a run's last step, so even a step that was queued before the
    host saw an end token writes only to pages that the sequence held."""

    sequences: list[Sequence]
    drafts: list[list[int]]  # for each sequence, all of one length
    captured: CapturedStep
    steps_left: int
    # For each step, its tokens and perhaps their log-probabilities.
    queued: deque[tuple[Download, Download | None]] = field(default_factory=deque)


class Decoder:
    def __init__(self, model: Transformer, pages: SharedPages, queue: Queue, speculate: bool) -> None:
        self._model = model
        self._pages = pages
        self._queue = queue
        self._speculate = speculate
        self.reset()

    def reset(self) -> None:
        self._run: Run | None = None
        self.steps: OrderedDict[tuple[StepShape, str | None], CapturedStep] = OrderedDict()

    def step(self, sequences: list[Sequence]) -> None:
        """Adds at least a token to each, or first collects a step that was queued for an earlier batch."""
        keys = self._pages.pool.keys
        self._forget_old_storage()
        run = self._run
        drafts = self._drafts(sequences)
        if run and (drafts or run.sequences != sequences or run.captured.step.layout.keys is not keys):
            run.steps_left = 0
        if run is None or not (run.steps_left or run.queued):
            run = self._run = self._load(sequences, drafts) if sequences else None
        if run is None:
            return
        while run.steps_left and len(run.queued) <= self._queue.run_ahead:
            run.queued.append(self._launch(run))
            run.steps_left -= 1
        self._accept(run, *run.queued.popleft())

    def begin(self, sequences: list[Sequence], hidden: Tensor) -> None:
        """Adds a token to each, from the hidden state that a pass over its prompt ended with."""
        drafts: list[list[int]] = [[] for _ in sequences]
        step = DecodeStep(self._model, self._pages.pool, self._queue, self._shape(sequences, drafts))
        step.load(sequences, drafts)
        run = Run(sequences, drafts, CapturedStep(step, lambda: step.sample(hidden)), 0)
        self._accept(run, *self._launch(run))

    def _drafts(self, sequences: list[Sequence]) -> list[list[int]] | None:
        """Only where a row's result cannot depend on the rows beside it, so that drafts change no token."""
        if not (self._speculate and 0 < len(sequences) * LEAST_WIDTH <= SPECULATED_ROWS):
            return None
        if not self._queue.is_invariant(backends.candidates(self._pages.pool.keys[0])):
            return None
        if any(each.request.logits_processors for each in sequences):
            return None
        lengths = [each.drafter.length(each.tokens) for each in sequences]
        # At least half of the sequences must want drafts this long.
        wanted = sorted(lengths)[len(lengths) // 2] + 1
        width = power_of_two(min(wanted, self._room(sequences), SPECULATED_ROWS // len(sequences)) + 1) // 2
        if width < LEAST_WIDTH:
            return None
        drafts = [each.drafter.draft(each.tokens, width - 1) for each in sequences]
        if not any(drafts):
            return None
        return [
            draft + each.tokens[-1:] * (width - 1 - len(draft))
            for draft, each in zip(drafts, sequences, strict=True)
        ]

    def _room(self, sequences: list[Sequence]) -> int:
        """The tokens that every one may still gain, within its limit and its pages."""
        return min(min(each.remaining, self._pages.room(each)) for each in sequences)

    def _load(self, sequences: list[Sequence], drafts: list[list[int]] | None) -> Run:
        self._pages.reserve(list(sequences))
        steps = self._room(sequences)
        if drafts or any(each.request.logits_processors for each in sequences):
            steps = 1  # the host chooses what comes next
        drafts = drafts or [[] for _ in sequences]
        captured = self._captured(self._shape(sequences, drafts))
        captured.step.load(sequences, drafts)
        return Run(sequences, drafts, captured, steps)

    def _shape(self, sequences: list[Sequence], drafts: list[list[int]]) -> StepShape:
        return StepShape(
            batch=self._queue.batch_size(len(sequences)),
            width=1 + len(drafts[0]),
            pages=power_of_two(max(len(each.pages) for each in sequences)),
            penalised=any(each.request.repetition_penalty != 1 for each in sequences),
        )

    def _forget_old_storage(self) -> None:
        if any(each.step.layout.keys is not self._pages.pool.keys for each in self.steps.values()):
            self.steps.clear()

    def _captured(self, shape: StepShape) -> CapturedStep:
        pool = self._pages.pool
        self._forget_old_storage()
        key = (shape, backends.forced())
        captured = self.steps.pop(key, None)
        if captured is None:
            # A new step's rows are idle, so capturing may run it without touching the cache.
            step = DecodeStep(self._model, pool, self._queue, shape)
            captured = CapturedStep(step, self._queue.capture(step.run, backends.candidates(pool.keys[0])))
        self.steps[key] = captured
        if len(self.steps) > self._queue.kept_steps:
            self.steps.popitem(last=False)
        return captured

    def _launch(self, run: Run) -> tuple[Download, Download | None]:
        step = run.captured.step
        tokens = run.captured.run()
        for row, sequence in enumerate(run.sequences):
            if sequence.request.logits_processors:
                try:
                    tokens[row] = step.sample_processed(row, sequence)
                except Exception as error:  # it belongs to that sequence's reader, who may be another thread
                    sequence.error = error
        download = self._queue.download
        wants_logprobs = any(each.request.logprobs for each in run.sequences)
        return download(tokens), download(step.logprobs(tokens)) if wants_logprobs else None

    def _accept(self, run: Run, get_tokens: Download, get_logprobs: Download | None) -> None:
        """A drafted token counts if it is the one that was sampled, and then so does the row after it."""
        tokens = get_tokens()
        logprobs = get_logprobs() if get_logprobs else None
        for index, (sequence, draft) in enumerate(zip(run.sequences, run.drafts, strict=True)):
            for row, drafted in enumerate([*draft, None], index * (len(draft) + 1)):
                if sequence.is_done:
                    break
                sequence.accept(
                    tokens[row], logprobs[row] if logprobs and sequence.request.logprobs else None
                )
                if tokens[row] != drafted:
                    break
            sequence.news.append(sequence)
