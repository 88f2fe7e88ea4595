"""The one rule that decides whether a kernel's numbers are right."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

# Kernels accumulate in float32 in their own order and use the hardware's exp and rsqrt, good to 2 ulp each.
_FLOAT32_ROUNDINGS = 8


class Mismatch(AssertionError):
    """A result is not what the formula gives."""


def assert_accurate(actual: Tensor, exact: Tensor, plain: Tensor, name: str = "result") -> None:
    """`exact` is the explicit formula in float64, and `plain` is that formula at the kernel's dtype.

    The largest error of `actual` may be twice that of `plain`, plus one rounding of the largest value. An
    infinity has to be matched exactly, and NaN never passes.
    """
    if actual.shape != exact.shape:
        raise Mismatch(f"{name} has shape {list(actual.shape)}; expected {list(exact.shape)}")
    if not actual.numel():
        return
    exact = exact.detach()
    error = _distance(actual, exact)
    if error.isnan().any():
        raise Mismatch(f"{name} has {int(error.isnan().sum())} NaN, the first at {_position(error.isnan())}")
    # Where plain PyTorch overflows, it excuses nothing.
    plain_error = _distance(plain, exact).nan_to_num(0, 0).max().item()
    largest = exact.nan_to_num(0, 0, 0).abs().max().item()
    # A result that is zero by cancellation is judged at the size of the inputs, which is 1.
    largest = largest if largest > 1e-12 else 1.0
    kind = torch.finfo(actual.dtype)
    rounding = max(kind.eps, _FLOAT32_ROUNDINGS * torch.finfo(torch.float32).eps)
    bound = 2 * plain_error + rounding * largest + kind.tiny * kind.eps
    if (worst := error.max().item()) > bound:
        at = _position(error)
        raise Mismatch(
            f"{name} is off by {worst:.3g}, over the bound {bound:.3g} (plain PyTorch: {plain_error:.3g}): "
            f"{actual[at].item():.6g} for {exact[at].item():.6g} at {at}; "
            f"{int((error > bound).sum())} of {error.numel()} are over"
        )


def _distance(values: Tensor, exact: Tensor) -> Tensor:
    values = values.detach().double()
    return torch.where(values == exact, 0, (values - exact).abs())


def _position(values: Tensor) -> tuple[int, ...]:
    """Where the largest is."""
    if not values.ndim:
        return ()
    return tuple(int(index) for index in torch.unravel_index(values.double().argmax().cpu(), values.shape))


@contextlib.contextmanager
def poisoned_outputs() -> Iterator[None]:
    """Inside, torch fills new tensors with NaN (or the largest integer), so an unwritten element shows."""
    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous)
