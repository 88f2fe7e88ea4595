"""Trial calls that show whether someone else's module computes what fastlm does."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Runs trial calls on the CPU, whatever mode the caller is in, and leaves the random state as it was."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def with_random_parameters(module: nn.Module, dtype: torch.dtype = torch.float32) -> Any:
    """A shallow copy. Trained or not, the module's own values could hide a difference."""
    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    twin._parameters = {
        name: None if value is None else nn.Parameter(torch.randn(value.shape, dtype=dtype))
        for name, value in module._parameters.items()
    }
    return twin


def same_function(theirs: Tensor, ours: Tensor, inputs: list[Tensor]) -> bool:
    """Whether two float32 results and their gradients differ by no more than rounding."""
    if theirs.shape != ours.shape or theirs.dtype != ours.dtype:
        return False
    grad = torch.randn_like(ours)
    expected, actual = ((out, *torch.autograd.grad(out, inputs, grad)) for out in (theirs, ours))
    return all(
        (first - second).abs().max() <= 2e-5 * first.abs().max()
        for first, second in zip(expected, actual, strict=True)
    )
