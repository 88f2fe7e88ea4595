"""The CPU's counterpart of a CUDA graph: a step's kernel calls, recorded once and repeated.

Checks, allocations and views take Python about as long as the kernels take to stream a small model's weights,
and they come out the same in every step. A recording keeps their results and repeats only what computes,
each stretch of kernels as one program: in one parallel region, with the GIL released.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastlm import backends
from fastlm.backends import cpu
from fastlm.backends.contract import Declined
from fastlm.generation.team_size import TeamSize

# Recording costs about as much as this many replays save, and many batches are gone sooner.
RUNS_BEFORE_RECORDING = 4

Call = Callable[[int], Any]  # takes the number of threads

ALLOCATORS = (torch.empty, torch.empty_like, Tensor.new_empty, Tensor.new_empty_strided)
# Most of a step's calls only ask about a tensor. "__get__" reads an attribute.
QUESTIONS = frozenset(("__get__", "__len__", "dim", "is_contiguous", "is_neg", "numel", "size", "stride"))


class ReplayedStep:
    """Stands in for `step`, whose calls must not depend on the values in its tensors.

    Each result is valid until the next call.
    """

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step = step
        self._runs = 0
        self._team = TeamSize()
        self._recording: tuple[list[Call], Tensor] | None = None

    def __call__(self) -> Tensor:
        if self._recording is not None:
            calls, result = self._recording
            self._team.run(lambda threads: [call(threads) for call in calls])
            return result
        self._runs += 1
        if self._runs != RUNS_BEFORE_RECORDING + 1:
            return self._step()
        recorder = _Recorder()
        with recorder, backends.wrapping_kernels(recorder.wrap):
            result = self._step()
        if recorder.is_complete:
            self._recording = (recorder.calls, result)
        return result


class _Recorder(TorchFunctionMode):
    """Notes each kernel, and each of torch's own functions that writes or computes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.is_complete = True

    def wrap(self, kernel: Callable[..., None]) -> Callable[..., None]:
        def record(*arguments: Any) -> None:
            if not (self.calls and isinstance(self.calls[-1], cpu.extension.Program)):
                self.calls.append(cpu.extension.Program())
            program: Any = self.calls[-1]
            try:
                program.record(kernel, arguments)
            except Declined:
                self.is_complete = False  # the reference takes over, and it may branch on values
                raise

        return record

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in QUESTIONS:
            return function(*args, **(kwargs or {}))
        call = functools.partial(function, *args, **(kwargs or {}))
        inputs = _tensors([call.args, list(call.keywords.values())])
        versions = _versions(inputs)
        result = call()
        if _versions(inputs) != versions:
            self.calls.append(lambda _: call())
        elif function not in ALLOCATORS and _storages(_tensors(result)) - _storages(inputs):
            self.is_complete &= isinstance(result, Tensor)
            self.calls.append(lambda _: result.copy_(call()))
        return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _versions(tensors: list[Tensor]) -> list[int]:
    """Inference tensors keep no version, but neither can they be written to here."""
    return [tensor._version for tensor in tensors if not tensor.is_inference()]


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
