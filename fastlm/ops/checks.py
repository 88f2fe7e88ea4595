"""Argument checks. An error names the argument, what came and what was expected.

A wrong type or dtype is a TypeError; a wrong shape, device or value is a ValueError.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastlm.ops.dispatch import can_read
from fastlm.options import ACTIVATIONS

HALF = (torch.bfloat16, torch.float16)
FLOATING = (torch.float32, *HALF, torch.float64)
INTEGER = (torch.int32, torch.int64)


class Range(NamedTuple):
    """The values that an option may take. `holds` works on a number and on a tensor, and is False for NaN."""

    text: str
    holds: Callable[[Any], Any]


FINITE = Range("a finite number", lambda value: (value > -math.inf) & (value < math.inf))
POSITIVE = Range("a finite number above 0", lambda value: (value > 0) & (value < math.inf))
NOT_NEGATIVE = Range("a finite number, at least 0", lambda value: (value >= 0) & (value < math.inf))
FRACTION = Range("a number in [0, 1]", lambda value: (value >= 0) & (value <= 1))


def check_kind(
    name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}, like the other tensors")


def shape_error(name: str, tensor: Tensor, expected: object) -> ValueError:
    shown = list(expected) if isinstance(expected, tuple) else expected
    return ValueError(f"{name} has shape {list(tensor.shape)}; expected {shown}")


def check_tensor(
    name: str, tensor: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if (
        isinstance(tensor, Tensor)
        and tensor.shape == shape
        and tensor.dtype in dtypes
        and tensor.device == device
    ):
        return
    check_kind(name, tensor, dtypes, device)
    raise shape_error(name, tensor, shape)


def check_rows(name: str, tensor: Any) -> int:
    """A floating tensor [..., width]. Returns the width."""
    if isinstance(tensor, Tensor) and tensor.dtype in FLOATING and (shape := tensor.shape):
        return shape[-1]
    check_kind(name, tensor, FLOATING)
    raise shape_error(name, tensor, "at least one dimension")


def check_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 not in strides or not tensor.numel():
        return
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, strides, strict=True)):
        raise ValueError(f"{name} is expanded, with strides {strides}; expected memory for each element")


def companion_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes allowed for a parameter, residual or bias beside an input of this dtype."""
    if dtype in HALF:
        return (dtype, torch.float32)
    return FLOATING if dtype == torch.float64 else (torch.float32, *HALF)


def number(name: str, value: Any, allowed: Range) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(
            value, (int, numbers.Real, torch.SymFloat, torch.SymInt)
        ):
            raise TypeError(f"{name} is a {type(value).__name__}; expected {allowed.text}")
        try:
            value = torch.sym_float(value)
        except OverflowError:
            raise ValueError(f"{name} is beyond the range of a float; expected {allowed.text}") from None
    if not allowed.holds(value):
        raise ValueError(f"{name} is {value}; expected {allowed.text}")
    return value


def integer(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    if type(value) is not int:
        try:
            # An array has __index__ whatever it holds, so only the attempt tells.
            value = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{name} is a {type(value).__name__}; expected an integer") from None
    if not lowest <= value <= highest:
        expected = f"at least {lowest}" if highest == math.inf else f"an integer in [{lowest}, {highest}]"
        raise ValueError(f"{name} is {value}; expected {expected}")
    return value


def check_values(name: str, tensor: Tensor, allowed: Range) -> None:
    """Checks the elements where that is free of waiting; elsewhere the result shows a bad one."""
    if can_read(tensor):
        good = allowed.holds(tensor)
        if not good.all():
            raise ValueError(f"{name} holds {tensor[~good][0].item()}; expected {allowed.text}")


def per_row(
    name: str, option: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """An option with a value for each row, expanded to the rows' `shape`."""
    check_kind(name, option, FLOATING + INTEGER if dtype.is_floating_point else INTEGER, device)
    if option.shape == shape:
        return option.to(dtype)
    sizes = zip(reversed(option.shape), reversed(shape), strict=False)
    if option.ndim > len(shape) or any(size not in (1, full) for size, full in sizes):
        raise shape_error(name, option, f"one value for each row, {list(shape)}")
    return option.to(dtype).expand(shape)


def activation_number(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS.index(activation)
