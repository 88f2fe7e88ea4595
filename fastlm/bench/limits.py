"""The machine's limits: the best rates that torch's own kernels reach here and now, on random data."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from fastlm.bench.case import Contender, Limit, Setting
from fastlm.bench.timing import EventTimer, WallTimer


def best_rate(setting: Setting, work: float, *calls: Callable[[], object]) -> float:
    """The median of five batches, for the fastest of several ways to do the work."""
    kind = EventTimer if setting.on_gpu else WallTimer
    timers = [kind(Contender(call), [()], setting.on_gpu, 1e-5 if setting.tiny else 0.01) for call in calls]
    return work / min(sorted(timer.sample() for _ in range(5))[2] for timer in timers)


@functools.cache
def buffers(setting: Setting) -> tuple[torch.Tensor, torch.Tensor]:
    """Two float32 matrices that no cache holds."""
    source = torch.rand(setting.size(2**16 if setting.on_gpu else 2**15, 64), 4096, device=setting.device)
    return source, source.clone()


def memory_rate(setting: Setting, limit: Limit) -> float:
    source, target = buffers(replace(setting, dtype=torch.float32))
    if limit is Limit.COPY:
        return best_rate(setting, 2 * source.nbytes, lambda: target.copy_(source))
    return best_rate(setting, source.nbytes, source.sum, lambda: source.view(-1).dot(source.view(-1)))


@functools.cache
def arithmetic_rate(setting: Setting) -> float:
    size = setting.size(8192 if setting.on_gpu else 2048, 32)
    x, weight = setting.randn(size, size), setting.randn(size, size)
    calls = [lambda: x @ weight.T]
    if not setting.on_gpu and onednn_serves(setting.dtype):
        # On AMD processors, torch's plain float32 product reaches under half of this one's rate.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, size)
        calls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return best_rate(setting, 2 * size**3, *calls)


def onednn_serves(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


steady_memory_rate = functools.cache(memory_rate)


def rate(setting: Setting, limit: Limit) -> float:
    """Bytes or operations a second. A CPU shares its memory bus with neighbours, so that is measured anew."""
    if limit is Limit.ARITHMETIC:
        return arithmetic_rate(setting)
    return (steady_memory_rate if setting.on_gpu else memory_rate)(setting, limit)
