"""Runs sequences through a model: prompts in chunks, then decode steps, with the host ahead of the device.

The sequences on the host are the truth. A decode step's tensors are a copy that is loaded for a run of steps,
and loaded again when the batch changes or when another caller has used them in between.
"""

import contextlib
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import fastlm
from fastlm import backends
from fastlm.generation.cache import PagePool, page_table
from fastlm.generation.queues import power_of_two, queue_for
from fastlm.generation.sequence import Chunk, Sequence
from fastlm.generation.step import DecodeStep, StepShape
from fastlm.models import Transformer

# Pages are reserved for this many steps at a time, so a generous max_new_tokens costs no memory by itself.
LONGEST_RUN = 1024
# Tokens whose logits are held at once when scoring.
SCORED_TOKENS = 128


@dataclass
class CapturedStep:
    step: DecodeStep
    run: Callable[[], Tensor]
    holder: list[Sequence] | None = None  # the batch whose state is loaded


class Engine:
    """Safe to call from several threads. No lock or torch mode is held while a caller has control."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.pool = PagePool(model)
        self.queue = queue_for(self.pool.device)
        self._lock = threading.Lock()
        self._steps: OrderedDict[tuple[StepShape, str | None], CapturedStep] = OrderedDict()

    def generate(self, sequences: Iterable[Sequence], batch_size: int) -> Generator[Chunk, None, None]:
        """A chunk for each new token, from `batch_size` sequences at a time."""
        waiting = iter(sequences)
        while batch := list(itertools.islice(waiting, batch_size)):
            try:
                yield from (
                    Chunk(each.index, "", [], each.finish_reason) for each in batch if each.finish_reason
                )
                self._prefill(self._unfinished(batch))
                while running := self._unfinished(batch):
                    yield from self._decode(running)
            finally:
                # Steps still queued may write to these pages, but they run before any work of the next owner.
                for sequence in batch:
                    self.pool.release(sequence.pages)

    def log_probability(self, tokens: list[int], given: int) -> float:
        """Of tokens[given:] after tokens[:given], where `given` is at least 1."""
        pages: list[int] = []
        total = 0.0
        try:
            for start in range(0, len(tokens) - 1, self.queue.prefill_tokens):
                end = min(start + self.queue.prefill_tokens, len(tokens) - 1)
                with self._working():
                    self._reserve([pages], [len(tokens) - 1])
                    hidden = self._feed([tokens[start:end]], [pages], [end])
                    first = max(start, given - 1)
                    if first < end:
                        total -= self._summed_loss(hidden[first - start :], tokens[first + 1 : end + 1])
        finally:
            self.pool.release(pages)
        return total

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Exclusive use of the device's queue, whatever modes the caller has turned on."""
        no_autocast = torch.autocast(self.pool.device.type, enabled=False)
        with self._lock, self.queue.active(), torch.inference_mode(False), torch.no_grad(), no_autocast:
            yield

    def _unfinished(self, batch: list[Sequence]) -> list[Sequence]:
        for sequence in batch:
            if sequence.finish_reason:
                self.pool.release(sequence.pages)
        return [sequence for sequence in batch if not sequence.finish_reason]

    def _reserve(self, page_lists: list[list[int]], lengths: list[int]) -> None:
        storage = self.pool.keys
        self.pool.reserve(page_lists, lengths)
        if self.pool.keys is not storage:
            self._steps.clear()

    def _reserve_run(self, sequences: list[Sequence]) -> None:
        lengths = [len(each.tokens) - 1 + min(each.remaining, LONGEST_RUN) for each in sequences]
        self._reserve([each.pages for each in sequences], lengths)

    def _prefill(self, sequences: list[Sequence]) -> None:
        """Caches all of each prompt but its last token, which the first decode step takes."""
        with self._working():
            self._reserve_run(sequences)
        budget = self.queue.prefill_tokens
        waiting = sorted(sequences, key=lambda each: len(each.tokens), reverse=True)
        while waiting and (longest := len(waiting[0].tokens) - 1):
            # Short prompts share a pass, padded on the left; a long one takes several passes alone.
            count = max(1, budget // longest)
            group = [each for each in waiting[:count] if 2 * len(each.tokens) > longest]
            waiting = waiting[len(group) :]
            paddings = [longest + 1 - len(each.tokens) for each in group]
            rows = [[0] * padding + each.tokens[:-1] for padding, each in zip(paddings, group, strict=True)]
            for start in range(0, longest, budget):
                end = min(start + budget, longest)
                with self._working():
                    lengths = [end - padding for padding in paddings]
                    self._feed([row[start:end] for row in rows], [each.pages for each in group], lengths)

    def _feed(self, rows: list[list[int]], page_lists: list[list[int]], lengths: list[int]) -> Tensor:
        """Appends rows of tokens that end at these lengths, and returns their hidden states."""
        upload = self.queue.upload
        width = -(-max(lengths) // self.pool.page_size)
        table = page_table([pages[:width] for pages in page_lists])
        layout = self.pool.layout(upload(table), upload(np.array(lengths, np.int32)))
        return self.model.cached_states(upload(np.array(rows, np.int64)), layout)

    def _summed_loss(self, hidden: Tensor, targets: list[int]) -> float:
        target_parts = self.queue.upload(np.array(targets, np.int64)).split(SCORED_TOKENS)
        losses = [
            fastlm.cross_entropy(self.model.head(part).float(), target, reduction="none")
            for part, target in zip(hidden.split(SCORED_TOKENS), target_parts, strict=True)
        ]
        return sum(torch.cat(losses).tolist())

    def _decode(self, sequences: list[Sequence]) -> Iterator[Chunk]:
        """One run of steps. It ends when a sequence finishes or another caller disturbs the loaded state.

        No sequence can reach its limit before the run's last step, so even a step that was queued before the
        host saw an end token writes only to pages that the sequence holds.
        """
        steps_left = min(LONGEST_RUN, *(each.remaining for each in sequences))
        captured = None
        queued: deque[Callable[[], list[int]]] = deque()
        while steps_left or queued:
            if steps_left:
                with self._working():
                    captured = captured or self._load(sequences)
                    if captured.holder is not sequences or captured.step.layout.keys is not self.pool.keys:
                        steps_left = 0
                    while steps_left and len(queued) <= self.queue.run_ahead:
                        queued.append(self.queue.download(captured.run()))
                        steps_left -= 1
            tokens = queued.popleft()() if queued else []
            for sequence, token in zip(sequences, tokens, strict=False):  # the rest are idle rows
                if not sequence.finish_reason:
                    yield sequence.accept(token)
                    if sequence.finish_reason:
                        steps_left = 0

    def _load(self, sequences: list[Sequence]) -> CapturedStep:
        self._reserve_run(sequences)
        shape = StepShape(
            batch=self.queue.batch_size(len(sequences)),
            pages=power_of_two(max(len(each.pages) for each in sequences)),
            penalised=any(each.request.repetition_penalty != 1 for each in sequences),
        )
        key = (shape, backends.forced())
        captured = self._steps.pop(key, None)
        if captured is None:
            # A new step's rows are idle, so capturing may run it without touching the cache.
            step = DecodeStep(self.model, self.pool, self.queue, shape)
            back_ends = backends.candidates(self.pool.keys[0])
            captured = CapturedStep(step, self.queue.capture(step.run, back_ends))
        self._steps[key] = captured
        if len(self._steps) > self.queue.kept_steps:
            self._steps.popitem(last=False)
        captured.holder = sequences
        captured.step.load(sequences)
        return captured
