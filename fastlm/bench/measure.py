"""Checks and times one case in this process."""

import contextlib
import math
import statistics
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

import torch

from fastlm.bench import check, limits, timing
from fastlm.bench.case import OURS, Case, Clock, Inputs, Limit, Setting

# More than a core's share of the last cache level on any CPU.
CPU_CACHE_BYTES = 256 << 20

# Seconds for one batch of one contender, and for all the rounds of a case.
PACES = {"cpu": (0.03, 1.0), "cuda": (0.004, 0.08), "brief": (0.01, 0.25), "tiny": (1e-5, 0.0)}


@dataclass
class Entry:
    """One contender's part of a row."""

    seconds: float | None = None  # the median, for one step
    spread: float | None = None  # from the first quartile to the third, over the median
    clock: str | None = None
    is_rival: bool = True  # False for fastlm, and for a yardstick
    kernels: list[str] = field(default_factory=list)  # fastlm's that ran, as "back end.kernel"
    error: str | None = None
    traceback: str | None = None


@dataclass
class Row:
    case: str
    entries: dict[str, Entry] = field(default_factory=dict)
    limit: Limit | None = None
    work: float | None = None  # bytes or operations, for one step
    limit_rate: float | None = None  # of them, a second
    group: str | None = None
    error: str | None = None  # what stopped the whole case
    uncapturable: str | None = None  # a contender to time eagerly, in a fresh process

    @property
    def errors(self) -> list[str]:
        named = [f"{name}: {entry.error}" for name, entry in self.entries.items() if entry.error]
        return [self.error, *named] if self.error else named


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@contextlib.contextmanager
def reporting(entry: Entry) -> Iterator[None]:
    """A contender's failure stays its own."""
    try:
        yield
    except timing.CaptureError:
        raise
    except Exception as error:
        entry.error = describe(error)
        entry.traceback = traceback.format_exc()


def draw_rotation(setting: Setting, case: Case) -> list[Inputs]:
    """Sets of inputs that hold twice a GPU's L2 cache. On the CPU, only a streaming case runs from memory."""
    torch.manual_seed(0)
    first = case.draw()
    count = case.input_sets
    if count is None:
        size = sum(tensor.nbytes for tensor in first if isinstance(tensor, torch.Tensor))
        if case.work and case.limit in (Limit.COPY, Limit.READ):
            size = min(size, int(case.work(*first)))  # some inputs are for one contender alone
        if setting.on_gpu:
            total = 2 * torch.cuda.get_device_properties().L2_cache_size
        else:
            total = CPU_CACHE_BYTES if case.limit is Limit.READ else 0
        count = 2 if setting.tiny else max(2, math.ceil(total / size))
    return [first, *[case.draw() for _ in range(count - 1)]]


def check_contenders(case: Case, inputs: Inputs, entries: dict[str, Entry]) -> None:
    ours = None
    for name, contender in case.contenders.items():
        with reporting(entries[name]), check.watch_kernels() as served:
            result = check.evidence(contender, inputs)
            entries[name].kernels = sorted(served)
            if name == OURS:
                ours = result
            elif ours is not None and contender.checked:
                check.require_agreement(case, ours, result, contender.inexact)


def time_contenders(
    setting: Setting, case: Case, inputs: list[Inputs], row: Row, eager: Collection[str]
) -> None:
    """Each round times a batch of every contender, so a change in the machine's speed meets all alike."""
    is_brief = setting.table in ("quick", "corners") and not setting.on_gpu
    batch_seconds, case_seconds = PACES["tiny" if setting.tiny else "brief" if is_brief else setting.device]
    timers: dict[str, timing.WallTimer] = {}
    for name, contender in case.contenders.items():
        kind = timing.WallTimer
        if setting.on_gpu and case.clock is Clock.KERNEL:
            kind = timing.EventTimer if name in eager else timing.GraphTimer
        if not row.entries[name].error:
            try:
                with reporting(row.entries[name]):
                    timers[name] = kind(contender, inputs, setting.on_gpu, batch_seconds)
            except timing.CaptureError as error:
                row.uncapturable = name
                row.error = f"{name} cannot be captured: {describe(error)}"
                return
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in timing.rounds(case_seconds):
        for name, timer in timers.items():
            if not row.entries[name].error:
                with reporting(row.entries[name]):
                    samples[name].append(timer.sample() / case.steps)
    for name, timer in timers.items():
        entry = row.entries[name]
        if not entry.error:
            low, entry.seconds, high = statistics.quantiles(samples[name], method="inclusive")
            entry.spread = (high - low) / entry.seconds
            entry.clock = timer.clock


def measure(setting: Setting, case: Case, eager: Collection[str] = ()) -> Row:
    """On a GPU, the contenders named in `eager` are timed without a CUDA graph."""
    entries = {
        name: Entry(is_rival=contender.checked and not name.startswith(OURS))
        for name, contender in case.contenders.items()
    }
    row = Row(case.title, entries, case.limit, group=case.group and f"{case.group} {case.title.split()[-1]}")
    try:
        inputs = draw_rotation(setting, case)
        check_contenders(case, inputs[0], row.entries)
        time_contenders(setting, case, inputs, row, eager)
        if case.limit and case.work and not row.error:
            row.work = case.work(*inputs[0]) / case.steps
            row.limit_rate = limits.rate(replace(setting, dtype=case.dtype), case.limit)
    except Exception as error:
        row.error = describe(error)
    return row


def call_once(case: Case) -> Row:
    """Calls each contender as `measure` will, which compiles whatever it needs."""
    row = Row(case.title, {name: Entry() for name in case.contenders})
    try:
        inputs = case.draw()
    except Exception as error:
        return replace(row, error=describe(error))
    for name, contender in case.contenders.items():
        with reporting(row.entries[name]):
            check.evidence(contender, inputs)
    return row
