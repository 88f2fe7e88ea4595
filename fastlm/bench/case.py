"""What a row of the benchmark is. A case is cheap to build: tensors and models appear only when it runs."""

import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import fastlm

Inputs = tuple[Any, ...]

# The contender that the others are checked against and compared with.
OURS = "fastlm"

# The largest relative distance between two contenders' results. This tells the same computation from another
# one; the tests hold the accuracy rule.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 3e-2}

DTYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


class Clock(enum.StrEnum):
    KERNEL = "kernel"  # device time on a GPU, wall time on the CPU
    WALL = "wall"  # eager calls, Python and launches included


class Limit(enum.StrEnum):
    COPY = "copy"  # bytes read plus bytes written
    READ = "read"  # bytes read
    ARITHMETIC = "arithmetic"  # floating-point operations in matrix products


@dataclass(frozen=True)
class Contender:
    call: Callable[..., Any]  # takes one set of inputs
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # entered outside the timing
    evidence: Callable[..., Any] | None = None  # what is compared, where the call's own result cannot be
    checked: bool = True  # False for a yardstick that does only a part of the work
    inexact: tuple[int, ...] = ()  # the results that this rival is known to get wrong, which are not compared


@dataclass(frozen=True)
class Case:
    name: str  # its first word names the operation
    dtype: torch.dtype
    draw: Callable[[], Inputs]  # one set of random inputs
    contenders: dict[str, Contender]
    limit: Limit | None = None
    work: Callable[..., float] | None = None  # from a set of inputs, the least bytes or operations of a call
    clock: Clock = Clock.KERNEL
    steps: int = 1  # time and work are reported for one step, such as a token
    input_sets: int | None = None  # None is as many as it takes to defeat the caches
    tolerance: float | None = None  # None is the dtype's
    group: str | None = None  # the cases of a group are summarised by their geometric mean
    seconds: int = 90  # beyond this, compilation included, it is taken to hang
    gigabytes: int = 3  # device memory that is enough to call each contender once

    @property
    def title(self) -> str:
        return f"{self.name} {DTYPE_NAMES[self.dtype]}"

    @property
    def is_model(self) -> bool:
        return self.steps > 1

    @property
    def operation(self) -> str:
        return self.name.split()[0]


@dataclass(frozen=True)
class Setting:
    """Which table is built, for which device and how large."""

    table: str
    device: str  # "cpu" or "cuda"
    tiny: bool = False
    compile: bool = True
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0  # of the corners

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def streaming(self) -> Limit:
        """The limit of a call that reads much and writes little."""
        return Limit.COPY if self.on_gpu else Limit.READ

    @property
    def compiler(self) -> str:
        """A rehearsal traces the compiled rivals, but does not wait for their code."""
        return "eager" if self.tiny else "inductor"

    def size(self, full: int, tiny: int) -> int:
        return min(full, tiny) if self.tiny else full

    def randn(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(std=std)

    def ours(self, contender: Contender, *, also_forced: bool = False) -> dict[str, Contender]:
        """fastlm's automatic choice and, in the GPU table, perhaps the Triton back end beside it."""
        if not (also_forced and self.table == "gpu"):
            return {OURS: contender}
        name = "triton" if self.on_gpu else "reference"  # which rehearses every case without a GPU
        forced = replace(contender, context=functools.partial(fastlm.backend, name))
        return {OURS: contender, f"{OURS}:{name}": forced}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def with_backward(
    case: Case, *, leaves: int, work_factor: float, outputs_like: tuple[int, ...] = (0,)
) -> Case:
    """The same case, forward and backward, with gradients for its first `leaves` inputs.

    `outputs_like` names, for each output, an input of its shape; it is empty for a scalar loss.
    """

    def draw() -> Inputs:
        inputs = case.draw()
        return (*inputs, [torch.randn_like(inputs[index]) for index in outputs_like])

    def differentiate(call: Callable[..., Any], *inputs: Any) -> tuple[Tensor, ...]:
        # Fresh leaves: an old one ties the backward pass to the stream of its first use, outside capture.
        variables = [tensor.detach().requires_grad_() for tensor in inputs[:leaves]]
        outputs = as_tuple(call(*variables, *inputs[leaves:-1]))
        gradients = torch.autograd.grad(outputs, variables, inputs[-1] or None)
        return (*[output.detach() for output in outputs], *gradients)

    def work(*inputs: Any) -> float:
        assert case.work is not None
        return work_factor * case.work(*inputs[:-1])

    contenders = {
        name: replace(contender, call=functools.partial(differentiate, contender.call))
        for name, contender in case.contenders.items()
        if name != "OpenVINO"  # which only infers
    }
    return replace(case, name=f"{case.name} +backward", draw=draw, contenders=contenders, work=work)


def with_copy(case: Case) -> Case:
    """Adds a yardstick: moving as many bytes, half read and half written, between reused buffers."""

    @functools.cache
    def buffer(size: int, owner: int | None) -> Tensor:
        return torch.rand(size // 8)

    def copy(*inputs: Any) -> None:
        assert case.work is not None
        size = int(case.work(*inputs))
        buffer(size, None).copy_(buffer(size, id(inputs[0])))  # the sources rotate as the inputs do

    return replace(case, contenders=case.contenders | {"copy": Contender(copy, checked=False)})


def swept_rows(name: str, make: Callable[[int, int, bool], Case]) -> Iterator[Case]:
    """make(rows, width, backward), over widths from a small model's to a large vocabulary."""
    for backward, width in itertools.product((False, True), (512, 4096, 32768, 151936)):
        case = with_copy(make(2**22 // width, width, backward))
        yield replace(case, group=f"{name} +backward" if backward else name, input_sets=2)


def as_small_call(case: Case) -> Case:
    """The same case as a program calls it, eagerly and on cached inputs: this measures overhead."""
    return replace(case, name=f"{case.name} eager-wall", clock=Clock.WALL, limit=None, input_sets=4)
