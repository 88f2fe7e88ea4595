"""Three ways to time a contender on rotating inputs, and the interleaving of several."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from fastlm.bench.case import Contender, Inputs


class CaptureError(Exception):
    """A contender could not be captured in a CUDA graph, which may leave the process unable to go on."""


class WallTimer:
    """The host's clock around eager calls. Building a timer warms the contender up and sizes its batch."""

    clock = "wall"

    def __init__(self, contender: Contender, inputs: Sequence[Inputs], on_gpu: bool, batch_seconds: float):
        self.contender = contender
        self.rotation = itertools.cycle(inputs)
        self.on_gpu = on_gpu
        self.calls = 1
        self.estimate = self.sample()
        if self.estimate < batch_seconds:
            # A first call finds cold caches, and would make the batch far too short.
            self.calls = min(8, math.ceil(batch_seconds / self.estimate))
            self.estimate = self.sample()
        self.calls = math.ceil(batch_seconds / self.estimate)

    def run(self) -> None:
        call = self.contender.call
        for inputs in itertools.islice(self.rotation, self.calls):
            call(*inputs)

    def sample(self) -> float:
        """Seconds a call, over one batch."""
        with self.contender.context():
            return self.elapsed() / self.calls

    def elapsed(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        self.run()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start


class EventTimer(WallTimer):
    """Device events around eager calls, for what cannot be captured."""

    clock = "events"

    def elapsed(self) -> float:
        return device_seconds(self.run)


class GraphTimer(EventTimer):
    """Device events around replays of a CUDA graph of many calls, so that the host's time is left out."""

    clock = "graph"

    def __init__(self, contender: Contender, inputs: Sequence[Inputs], on_gpu: bool, batch_seconds: float):
        self.replays = 0  # until the graph is captured, calls are eager
        torch.cuda.synchronize()
        # Libraries keep a workspace for each stream, and should make it before the capture.
        with torch.cuda.stream(capture_stream()):
            super().__init__(contender, inputs, on_gpu, batch_seconds)
        self.calls = len(inputs) * math.ceil(self.calls / len(inputs))
        self.graph = torch.cuda.CUDAGraph()
        try:
            with contender.context(), torch.cuda.graph(self.graph, stream=capture_stream()):
                self.run()
        except Exception as error:
            raise CaptureError(str(error.__context__ or error)) from error
        self.graph.replay()  # the first replay also uploads the graph
        self.replays = math.ceil(batch_seconds / device_seconds(self.graph.replay))

    def elapsed(self) -> float:
        return device_seconds(self.replay) / self.replays if self.replays else super().elapsed()

    def replay(self) -> None:
        for _ in range(self.replays):
            self.graph.replay()


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def device_seconds(run: Callable[[], None]) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def rounds(seconds: float) -> Iterator[int]:
    """At least three rounds, and more until the time is spent."""
    deadline = time.perf_counter() + seconds
    return itertools.takewhile(lambda done: done < 3 or time.perf_counter() < deadline, itertools.count())
