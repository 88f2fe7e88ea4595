"""The Triton back end: the kernels of fastlm_kernels, forward and backward, on NVIDIA and AMD GPUs.

Importing Triton is slow, so it waits until a GPU is found or a kernel is asked for.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from fastlm.backends.contract import Declined

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE_TYPES = ("cuda", "cpu") if INTERPRETED else ("cuda",)

# Ampere, the first with bfloat16 arithmetic.
OLDEST_CAPABILITY = (8, 0)

# The module of fastlm_kernels that holds each kernel.
KERNELS = {
    "attention": "attention",
    "attention_backward": "attention_backward",
    "cache_append": "cache",
    "norm": "norm",
    "norm_backward": "norm",
    "softmax": "softmax",
    "softmax_backward": "softmax",
    "sample": "sampling",
    "sampling_probs": "sampling",
    "cross_entropy": "cross_entropy",
    "cross_entropy_backward": "cross_entropy",
    "rotary": "rotary",
    "gated_activation": "gated_activation",
    "gated_activation_backward": "gated_activation",
}


def __getattr__(name: str) -> Callable[..., None]:
    if name not in KERNELS:
        raise AttributeError(f"the triton back end has no {name}")
    launcher = getattr(importlib.import_module(f"fastlm_kernels.{KERNELS[name]}"), name)

    takes_stacks = KERNELS[name] in ("norm", "softmax", "gated_activation")

    def kernel(*arguments: Any) -> None:
        if takes_stacks:
            arguments = tuple(map(_unstacked, arguments))
        try:
            launcher(*arguments)
        except NotImplementedError as error:  # how a launcher, which knows nothing of fastlm, declines
            raise Declined(str(error)) from error

    globals()[name] = kernel
    return kernel


def _unstacked(argument: Any) -> Any:
    return argument.flatten(0, -2) if isinstance(argument, torch.Tensor) and argument.ndim > 2 else argument


def missing() -> str | None:
    if not INTERPRETED:
        if not torch.cuda.is_available():
            return "torch sees no GPU"
        if torch.version.hip is None and torch.cuda.get_device_capability() < OLDEST_CAPABILITY:
            return f"it needs an Ampere GPU or a newer one, and this is a {torch.cuda.get_device_name()}"
    try:
        _architecture()
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except Exception as error:  # Triton builds its driver with a C compiler, which can fail in many ways.
        return f"Triton cannot start its driver ({error})"
    return None


def describe() -> str:
    version = importlib.import_module("triton").__version__
    place = "in its interpreter" if INTERPRETED else f"on {torch.cuda.get_device_name()} ({_architecture()})"
    return f"Triton {version} {place}"


def _architecture() -> str:
    from fastlm_kernels.launch import architecture

    return architecture()
