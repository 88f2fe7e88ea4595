"""Feeds prompts to the model in chunks: all but the last token, which the first decode step takes."""

import numpy as np
import torch
from torch import Tensor

import fastlm
from fastlm.generation.cache import page_table
from fastlm.generation.queues import Queue
from fastlm.generation.sequence import Job
from fastlm.generation.shared_pages import SharedPages
from fastlm.models import Transformer

# Tokens whose logits are held at once when scoring.
SCORED_TOKENS = 128
# Fewer common tokens are computed twice sooner than in a pass of their own.
WORTH_WAITING = 16


class Prefiller:
    def __init__(self, model: Transformer, pages: SharedPages, queue: Queue) -> None:
        self._model = model
        self._pages = pages
        self._queue = queue

    def step(self, jobs: list[Job]) -> None:
        """About one chunk's worth of passes, the oldest job first, so that decoding never waits for long."""
        spent = 0
        while jobs and spent < self._queue.prefill_tokens:
            if ready := [job for job in self._begin(jobs) if job.unfed]:
                group, length = self._group(ready)
                self._feed(group, length)
                spent += len(group) * length
            jobs = [job for job in jobs if job.unfed]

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
        longest = max(job.unfed for job in jobs if job.unfed <= 2 * first.unfed)
        length = min(longest, budget, self._pages.room(first))
        group = [job for job in jobs if length <= min(2 * job.unfed, self._pages.room(job))]
        group = group[: budget // length]
        return group, min(length, max(job.unfed for job in group))

    def _feed(self, jobs: list[Job], length: int) -> None:
        pool, upload = self._pages.pool, self._queue.upload
        counts = [min(length, job.unfed) for job in jobs]
        ids = np.empty((len(jobs), length), np.int64)
        for row, job, count in zip(ids, jobs, counts, strict=True):
            row[:count] = job.tokens[job.cached : job.cached + count]
            row[count:] = row[count - 1]  # an unused token might hold NaN, which masking does not stop
        ends = np.array([job.cached + length for job in jobs], np.int32)
        table = page_table([job.pages[: pool.pages_for(ends.max())] for job in jobs])
        layout = pool.layout(upload(table), upload(ends))
        if any(job.reusable < job.cached + count for job, count in zip(jobs, counts, strict=True)):
            self._score(jobs, counts, self._model.cached_states(upload(ids), layout))
        else:
            self._model.fill_cache(upload(ids), layout)
        for job, count in zip(jobs, counts, strict=True):
            job.cached += count
            self._pages.publish(job)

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
