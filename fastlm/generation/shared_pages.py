"""Gives jobs their pages, and lets them share those of a common prefix.

A page that no job holds keeps its contents, and can be found again, until its memory is needed.
"""

from collections import Counter

from fastlm.generation.cache import PagePool
from fastlm.generation.prefixes import Match, PrefixIndex
from fastlm.generation.sequence import Job

# Pages are reserved this many tokens ahead, so a generous max_new_tokens costs no memory by itself.
LONGEST_RUN = 1024


class SharedPages:
    def __init__(self, pool: PagePool, reuses: bool) -> None:
        self.pool = pool
        self.reuses = reuses
        self.reset()

    def reset(self) -> None:
        self._index = PrefixIndex(self.pool.page_size)
        self._holders: Counter[int] = Counter()  # beyond a page's first
        self.pool.reset()

    def find(self, job: Job) -> Match:
        return self._index.find(job.tokens[: job.reusable])

    def begin(self, matches: dict[Job, Match]) -> None:
        """Each job shares the whole pages of its match, and gets a copy of the last, which it will add to."""
        for job, match in matches.items():
            job.pages, job.cached = match.pages[: match.length // self.pool.page_size], match.length
            self._holders.update(page for page in job.pages if not self.pool.take_back(page))
        self.reserve(list(matches))
        partial = {job: match.pages for job, match in matches.items() if match.length % self.pool.page_size}
        self.pool.copy({job.pages[len(pages) - 1]: pages[-1] for job, pages in partial.items()})

    def reserve(self, jobs: list[Job]) -> None:
        lengths = [min(job.limit, len(job.tokens) + LONGEST_RUN) - 1 for job in jobs]
        for page in self.pool.reserve([job.pages for job in jobs], lengths):
            self._index.remove(page)

    def room(self, job: Job) -> int:
        """The tokens that its pages have left."""
        return len(job.pages) * self.pool.page_size - job.cached

    def publish(self, job: Job) -> None:
        if self.reuses:
            self._index.add(job.tokens[: job.cached], job.pages)

    def release(self, job: Job) -> None:
        self.publish(job)
        for page in reversed(job.pages):  # a prefix outlasts what follows it
            if self._holders[page]:
                self._holders[page] -= 1
            else:
                self.pool.release(page, is_worth_keeping=page in self._index)
        job.pages = []
