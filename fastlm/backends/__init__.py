"""Chooses, call by call, the back end whose kernel runs. contract.py lists the kernels."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fastlm.backends.contract import Declined, Kernels

NAMES = ("reference", "cpu", "triton", "cuda")
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# By device type, the back ends to try in turn. What none of them serves goes to the reference.
PREFERENCE: dict[str, tuple[str, ...]] = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

# Kernels that only fuse other operations, or stand in for one of torch's own. Where one is absent or
# declines, the operation runs the parts, so that is no error even under a forced back end.
OPTIONAL = ("append_and_attend", "linear", "matmul", "transposed_copy")

_forced: ContextVar[str | None] = ContextVar("fastlm_backend", default=None)
_wrapper: ContextVar[Callable[[Any], Any] | None] = ContextVar("fastlm_kernel_wrapper", default=None)


@functools.cache
def load(name: str) -> Kernels:
    """The module of a back end other than the reference."""
    module: Any = importlib.import_module(f"fastlm.backends.{name}")
    return module


@functools.cache
def missing(name: str) -> str | None:
    """Why a back end cannot run on this machine, or None if it can."""
    return None if name == "reference" else load(name).missing()


def forced() -> str | None:
    """The back end that an enclosing `with fastlm.backend(...)` names."""
    return _forced.get()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Forces one back end in this thread: a call that it cannot serve raises RuntimeError.

    Example:
        with fastlm.backend("reference"):
            expected = fastlm.softmax(x)
    """
    if name not in NAMES:
        raise ValueError(f"backend is {name!r}; expected one of {', '.join(NAMES)}")
    if reason := missing(name):
        raise RuntimeError(f"the {name} back end is not available: {reason}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


def candidates(tensor: Tensor) -> tuple[str, ...]:
    """The available back ends that may take this tensor, the best first."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    name = _forced.get()
    if name is None:
        return _available(PREFERENCE.get(device_type, ())) if tensor.dtype in KERNEL_DTYPES else ()
    if name == "reference":
        return ()
    if device_type not in load(name).DEVICE_TYPES or tensor.dtype not in KERNEL_DTYPES:
        raise RuntimeError(f"the {name} back end cannot serve {tensor.dtype} tensors on {tensor.device}")
    return (name,)


@functools.cache
def _available(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if not missing(name))


def serves(device_type: str) -> bool:
    """Whether this machine has kernels for the device."""
    return bool(_available(PREFERENCE.get(device_type, ())))


# What torch.compiler.assume_constant_result does, without its second of importing the compiler.
serves._dynamo_marked_constant = True  # type: ignore[attr-defined]


def forget_availability() -> None:
    """Makes the next call ask the back ends again whether they can run."""
    missing.cache_clear()
    _available.cache_clear()


@contextlib.contextmanager
def wrapping_kernels(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, this thread runs wrap(kernel) in each kernel's place. It is how a decode step is recorded."""
    token = _wrapper.set(wrap)
    try:
        yield
    finally:
        _wrapper.reset(token)


def launch(kernel: str, tensor: Tensor, *arguments: Any) -> bool:
    """Runs kernel(tensor, *arguments) on the first back end that serves it. False if none does."""
    reason = "it has no such kernel"
    wrap = _wrapper.get()
    for name in candidates(tensor):
        if function := getattr(load(name), kernel, None):
            try:
                (wrap(function) if wrap else function)(tensor, *arguments)
            except Declined as declined:
                reason = str(declined)
            else:
                return True
    if kernel not in OPTIONAL:
        refuse_if_forced(kernel, reason)
    return False


def find(kernel: str, tensor: Tensor) -> Callable[..., Any] | None:
    """The best kernel of this name for this tensor. Autograd finds its backward kernel in the forward pass,
    because the backward pass may run in another thread, outside `with fastlm.backend(...)`."""
    for name in candidates(tensor):
        if function := getattr(load(name), kernel, None):
            wrap = _wrapper.get()
            return wrap(function) if wrap else function
    refuse_if_forced(kernel, "it has no such kernel")
    return None


def refuse_if_forced(kernel: str, reason: str) -> None:
    """Called before a call falls to the reference, which a forced back end must never do silently."""
    name = _forced.get()
    if name not in (None, "reference"):
        raise RuntimeError(f"the {name} back end cannot serve {kernel}: {reason}")
