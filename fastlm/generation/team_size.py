"""Chooses how many threads replay a CPU step. Their number changes no result.

A step has hundreds of barriers. When other processes compete for the cores, each can cost a time slice, and
then fewer threads are far faster.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

# A step is starved if its first thread ran for less than this share of it.
STARVED_BELOW = 0.7
# A timing holds for so many times its length, which bounds what it costs to try a bad size again.
LIFETIME = 20


class Timing(NamedTuple):
    seconds: float
    starved_steps: int  # in a row
    expiry: float


class TeamSize:
    def __init__(self) -> None:
        self._timings: dict[int, Timing] = {}

    def run(self, step: Callable[[int], object]) -> None:
        """Calls step(threads)."""
        start, worked = time.perf_counter(), time.thread_time()
        threads = self.choose(torch.get_num_threads(), start)
        step(threads)
        end = time.perf_counter()
        self.note(threads, end - start, time.thread_time() - worked, end)

    def choose(self, threads: int, now: float) -> int:
        """Halves the team while it starves. A single starved step may be chance, and does not count."""
        tried = []
        while threads:
            timing = self._timings.get(threads)
            if timing is None or timing.expiry < now or timing.starved_steps == 1:
                return threads
            tried.append((timing.seconds, threads))
            threads = threads // 2 if timing.starved_steps else 0
        return min(tried)[1]

    def note(self, threads: int, seconds: float, worked: float, now: float) -> None:
        last = self._timings.get(threads, Timing(seconds, 0, 0))
        starved_steps = last.starved_steps + 1 if worked < STARVED_BELOW * seconds else 0
        seconds = (seconds + last.seconds) / 2
        self._timings[threads] = Timing(seconds, starved_steps, now + LIFETIME * seconds)
