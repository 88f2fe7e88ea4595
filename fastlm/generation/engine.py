"""Does a scheduler's work on one device: some of the prompts, and then a token for each sequence."""

import torch

from fastlm.generation.cache import PagePool
from fastlm.generation.decoder import Decoder
from fastlm.generation.drafts import Drafter
from fastlm.generation.prefill import Prefiller
from fastlm.generation.queues import queue_for
from fastlm.generation.sequence import Job, Sequence
from fastlm.generation.shared_pages import SharedPages
from fastlm.models import Transformer


class Engine:
    """One thread at a time may use it."""

    def __init__(
        self, model: Transformer, cache_bytes: int | None, reuse_prefixes: bool, speculate: bool
    ) -> None:
        self.model = model
        self.queue = queue_for(model.device)
        self.pool = PagePool(model, budget_bytes=cache_bytes or self.queue.memory() // 2)
        self._pages = SharedPages(self.pool, reuse_prefixes)
        self._prefiller = Prefiller(model, self._pages, self.queue)
        self.decoder = Decoder(model, self._pages, self.queue, speculate)

    def step(self, jobs: list[Job]) -> None:
        """Whatever modes the caller has turned on."""
        no_autocast = torch.autocast(self.pool.device.type, enabled=False)
        with self.queue.active(), torch.inference_mode(False), torch.no_grad(), no_autocast:
            if ended := self._prefiller.step([job for job in jobs if job.unfed]):
                self.decoder.begin(list(ended), torch.stack(list(ended.values())))
            ready = [job for job in jobs if isinstance(job, Sequence) and not job.unfed and not job.is_done]
            # If they have all just had a token, their readers get it before the next is computed.
            self.decoder.step([] if all(job in ended for job in ready) else ready)

    def release(self, job: Job) -> None:
        """Steps still queued may write after the job's cached tokens, but before any work of a next owner."""
        self._pages.release(job)
        if isinstance(job, Sequence):
            job.drafter = Drafter()  # a call keeps its finished jobs, and need not keep their counts

    def reset(self, jobs: list[Job]) -> None:
        """After a step that was cut short: trusts nothing but the jobs' tokens."""
        self.decoder.reset()
        self._pages.reset()
        for job in jobs:
            job.pages, job.cached = [], 0
