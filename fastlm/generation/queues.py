"""How work reaches a device and results come back: all that differs between the CPU and a GPU."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastlm.generation.memory import allowed_memory
from fastlm.generation.replay import ReplayedStep

# torch allows one graph capture at a time in a process.
_capture_lock = threading.Lock()


class Queue:
    """Runs everything at once, in the calling thread."""

    # Decode steps kept queued behind the one whose tokens the host is waiting for.
    run_ahead = 0
    # Tokens in one pass over prompts: enough to amortise reading the weights, few enough to stay in cache.
    prefill_tokens = 512
    # Captured steps kept for later calls. A recording holds every intermediate result, and is quick to make.
    kept_steps = 6

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Work issued inside runs in order, whichever thread issues it."""
        return contextlib.nullcontext()

    def memory(self) -> int:
        """The bytes that there may be for a cache."""
        return allowed_memory()

    def is_invariant(self, back_ends: tuple[str, ...]) -> bool:
        """Whether a step's result is at hand at once, with the same bits for a row in any batch."""
        return back_ends == ("cpu",) and not self.run_ahead

    def batch_size(self, rows: int) -> int:
        """The size of the decode step that serves this many rows."""
        return rows

    def upload(self, values: np.ndarray, into: Tensor | None = None) -> Tensor:
        source = self._stage(torch.from_numpy(values))
        target = torch.empty_like(source, device=self.device, pin_memory=False) if into is None else into
        return target.copy_(source, non_blocking=self.device.type == "cuda")

    def download(self, tokens: Tensor) -> Callable[[], list[Any]]:
        """Starts to read `tokens` as they are at this point of the queue; the result waits for them."""
        values = tokens.tolist()
        return lambda: values

    def capture(self, step: Callable[[], Tensor], back_ends: tuple[str, ...]) -> Callable[[], Tensor]:
        """A faster way to repeat `step`, which may be run here and must touch only tensors that stay put."""
        return ReplayedStep(step) if back_ends == ("cpu",) else step

    def _stage(self, values: Tensor) -> Tensor:
        return values


class CudaQueue(Queue):
    """One stream of its own, graphs for the decode steps, and transfers that do not make the host wait."""

    run_ahead = 2
    prefill_tokens = 4096
    kept_steps = 32

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        # Other threads wait for events of the first stream at any time, so it must never be capturing.
        self._capture_stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # which wrote the weights

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            yield

    def memory(self) -> int:
        spare = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + spare

    def batch_size(self, rows: int) -> int:
        # Idle rows cost less than a new graph each time that a row finishes.
        return power_of_two(rows) if rows <= 16 else -(-rows // 16) * 16

    def download(self, tokens: Tensor) -> Callable[[], list[Any]]:
        pinned = torch.empty(tokens.shape, dtype=tokens.dtype, device="cpu", pin_memory=True)
        pinned.copy_(tokens, non_blocking=True)
        copied = self._stream.record_event()

        def wait() -> list[Any]:
            copied.synchronize()
            return pinned.tolist()

        return wait

    def capture(self, step: Callable[[], Tensor], back_ends: tuple[str, ...]) -> Callable[[], Tensor]:
        if not back_ends:
            return step  # only the kernels promise never to wait for the device, which a capture forbids
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, _collector_paused():
            self._capture_stream.wait_stream(self._stream)
            try:
                with torch.cuda.stream(self._capture_stream):
                    step()  # compiling kernels and setting up cuBLAS cannot happen under capture
                with torch.cuda.graph(graph, stream=self._capture_stream, capture_error_mode="thread_local"):
                    result = step()
            finally:
                self._stream.wait_stream(self._capture_stream)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def _stage(self, values: Tensor) -> Tensor:
        return values.pin_memory()


def queue_for(device: torch.device) -> Queue:
    return CudaQueue(device) if device.type == "cuda" else Queue(device)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The garbage collector could destroy some other graph, which would spoil a capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
