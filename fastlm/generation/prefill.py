"""Feeds prompts to the model in chunks.

A prompt's last token rides along if the chunk has room, which saves reading the weights once more for the
first new token. Otherwise it is left to a decode step, as always where those are queued ahead of the host.
"""

import numpy as np
import torch
from torch import Tensor

import fastlm
from fastlm.generation.cache import page_table
from fastlm.generation.queues import Queue
from fastlm.generation.sequence import Job, Sequence
from fastlm.generation.shared_pages import SharedPages
from fastlm.models import Transformer

# Tokens whose logits are held at once when scoring.
SCORED_TOKENS = 128
# Fewer common tokens are computed twice sooner than in a pass of their own.
WORTH_WAITING = 16

Ended = dict[Sequence, Tensor]  # the hidden state of each one's last token


class Prefiller:
    def __init__(self, model: Transformer, pages: SharedPages, queue: Queue) -> None:
        self._model = model
        self._pages = pages
        self._queue = queue

    def step(self, jobs: list[Job]) -> Ended:
        """About one chunk's worth of passes, the oldest job first, so that decoding never waits for long."""
        spent = 0
        ended: Ended = {}
        while jobs and spent < self._queue.prefill_tokens:
            if ready := [job for job in self._begin(jobs) if job.unfed]:
                group, length = self._group(ready)
                ended |= self._feed(group, length)
                spent += len(group) * length
            jobs = [job for job in jobs if job.unfed]
        return ended

    def _begin(self, jobs: list[Job]) -> list[Job]:
        """The jobs that have pages. One whose next tokens another is about to compute waits for those."""

        def ahead(job: Job, start: int) -> tuple[int, ...]:
            return start, *job.tokens[start : start + WORTH_WAITING]

        claimed = {ahead(job, job.cached) for job in jobs if job.pages}
        matches = {}
        for job in jobs:
            if not job.pages:
                match = self._pages.find(job)
                can_wait = self._pages.reuses and match.length + WORTH_WAITING <= job.reusable
                if not (can_wait and ahead(job, match.length) in claimed):
                    claimed.add(ahead(job, match.length))
                    matches[job] = match
        self._pages.begin(matches)
        return [job for job in jobs if job.pages]

    def _group(self, jobs: list[Job]) -> tuple[list[Job], int]:
        """The first job and others of a like length. Padding follows the tokens, in a job's own pages."""
        budget, first = self._queue.prefill_tokens, jobs[0]
        wanted = {job: self._wanted(job) for job in jobs}
        longest = max(count for count in wanted.values() if count <= 2 * wanted[first])
        length = min(longest, budget, self._pages.room(first))
        group = [job for job in jobs if length <= min(2 * wanted[job], self._pages.room(job))]
        group = group[: budget // length]
        return group, min(length, max(wanted[job] for job in group))

    def _wanted(self, job: Job) -> int:
        return job.unfed + (isinstance(job, Sequence) and not self._queue.run_ahead)

    def _feed(self, jobs: list[Job], length: int) -> Ended:
        pool, upload = self._pages.pool, self._queue.upload
        ids = np.empty((len(jobs), length), np.int64)
        last_rows = {}
        for index, job in enumerate(jobs):
            fed = min(length, self._wanted(job))
            ids[index, :fed] = job.tokens[job.cached : job.cached + fed]
            ids[index, fed:] = ids[index, fed - 1]  # an unused token might hold NaN, which no mask stops
            if isinstance(job, Sequence) and fed > job.unfed:
                last_rows[job] = index * length + fed - 1
        rows = upload(np.array(list(last_rows.values()), np.int64)) if last_rows else None
        counts = [min(length, job.unfed) for job in jobs]
        ends = np.array([job.cached + length for job in jobs], np.int32)
        table = page_table([job.pages[: pool.pages_for(ends.max())] for job in jobs])
        layout = pool.layout(upload(table), upload(ends))
        if any(job.reusable < job.cached + count for job, count in zip(jobs, counts, strict=True)):
            hidden = self._model.cached_states(upload(ids), layout)
            self._score(jobs, counts, hidden)
            last_states = None if rows is None else hidden[rows]
        else:
            last_states = self._model.fill_cache(upload(ids), layout, rows)
        for job, count in zip(jobs, counts, strict=True):
            job.cached += count
            self._pages.publish(job)
        return {} if last_states is None else dict(zip(last_rows, last_states, strict=True))

    def _score(self, jobs: list[Job], counts: list[int], hidden: Tensor) -> None:
        length = len(hidden) // len(jobs)
        rows: list[int] = []
        targets: list[int] = []
        parts = {}
        for index, (job, count) in enumerate(zip(jobs, counts, strict=True)):
            first = job.reusable - job.cached
            if first < count:
                parts[job] = slice(len(rows), len(rows) + count - first)
                rows += range(index * length + first, index * length + count)
                targets += job.tokens[job.reusable + 1 : job.cached + count + 1]
        pairs = self._queue.upload(np.array([rows, targets], np.int64))
        losses = [
            fastlm.cross_entropy(self._model.head(hidden[row]).float(), target, reduction="none")
            for row, target in pairs.split(SCORED_TOKENS, dim=1)
        ]
        logprobs = torch.cat(losses).neg().tolist()
        for job, part in parts.items():
            job.logprobs += logprobs[part]
            job.news.append(job)
