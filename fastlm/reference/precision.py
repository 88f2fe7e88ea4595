"""The dtypes that the definitions compute in."""

import contextlib

import torch
from torch import Tensor


def accumulator(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def widest(tensor: Tensor) -> torch.dtype:
    """float64, on every device that has it."""
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def autocasting(tensor: Tensor) -> bool:
    device_type = tensor.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager:
    """Keeps autocast from narrowing a product of widened operands."""
    if autocasting(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
