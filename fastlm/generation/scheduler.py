"""Continuous batching: the jobs of every caller share one running batch, under a budget of pages.

There is no thread of our own. A reader with nothing to read takes the lock and advances all jobs by a step.
"""

import threading
from collections import deque
from collections.abc import Generator
from typing import TypeVar

from fastlm.generation.engine import Engine
from fastlm.generation.sequence import Job

AnyJob = TypeVar("AnyJob", bound=Job)


class Scheduler:
    """Safe to call from several threads. No lock or torch mode is held while a reader has control."""

    def __init__(self, engine: Engine, batch_size: int) -> None:
        self.engine = engine
        self._batch_size = batch_size
        self._waiting: deque[deque[Job]] = deque()  # each call's jobs; the calls take turns
        self._running: list[Job] = []
        self._has_failed = False
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        # The thread that is changing the state. If it is set while the lock is free, that was cut short.
        self._worker: int | None = None

    def check_fits(self, job: Job) -> None:
        pool = self.engine.pool
        if not job.is_done and self._pages(job) > pool.budget:
            raise ValueError(
                f"{job.name} may come to {job.limit:,} tokens, and the cache's budget holds "
                f"{pool.budget * pool.page_size:,}; ask for fewer, or raise cache_bytes"
            )

    def run(self, jobs: list[AnyJob]) -> Generator[AnyJob, None, None]:
        """Yields a job whenever it may have changed, until the reader has closed them all."""
        news: deque[AnyJob] = deque()
        for job in jobs:
            job.news = news  # type: ignore[assignment]
        unclosed = set(jobs)
        try:
            self._waiting.append(deque(jobs))
            while unclosed:
                if not news:
                    self._wait_or_step(news)
                elif (job := news.popleft()) in unclosed:
                    yield job
                    if job.is_closed:
                        unclosed.remove(job)
        finally:
            for job in unclosed:
                job.is_closed = True
            news.clear()
            # This may be a finaliser, even inside a step. Whoever has the lock will tidy up.
            if not self._lock.locked():
                with self._lock:
                    self._begin()
                    self._worker = None

    def _wait_or_step(self, news: deque[AnyJob]) -> None:
        if self._lock.locked() and self._worker == threading.get_ident():
            raise RuntimeError("a logits processor called the Generator that it runs in; give it another")
        # Locks are not fair. Without the turnstile, a thread that steps would take the lock again before a
        # reader whose tokens are ready had woken.
        with self._turnstile, self._lock:
            pass
        if news:
            return
        with self._lock:
            if not news:
                self._begin()
                self._step()
                self._retire()
                self._worker = None

    def _step(self) -> None:
        """After a failure, such as a lack of memory, the jobs finish one by one: an error is then its own."""
        self._has_failed &= bool(self._running)
        if not self._has_failed:
            self._admit()
        jobs = self._running[:1] if self._has_failed else self._running
        try:
            self.engine.step(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = error
            self._has_failed = True
            self._begin()

    def _begin(self) -> None:
        was_cut_short = self._worker is not None
        self._worker = threading.get_ident()
        if was_cut_short:
            self.engine.reset(self._running)
            for job in self._running:
                job.news.append(job)
        self._retire()

    def _retire(self) -> None:
        if done := [job for job in self._running if job.is_done]:
            for job in done:
                self.engine.release(job)
            self._running = [job for job in self._running if job not in done]

    def _admit(self) -> None:
        """A job starts only if the longest that it may come to fits, so none ever has to give way."""
        while self._waiting and len(self._running) < self._batch_size:
            jobs = self._waiting[0]
            if not jobs:
                self._waiting.popleft()
            elif jobs[0].is_done or jobs[0] in self._running:
                jobs[0].news.append(jobs[0])
                jobs.popleft()
            elif sum(map(self._pages, [jobs[0], *self._running])) <= self.engine.pool.budget:
                self._running.append(jobs[0])
                jobs.popleft()
                self._waiting.rotate(-1)
            else:
                return

    def _pages(self, job: Job) -> int:
        return self.engine.pool.pages_for(job.limit - 1)
