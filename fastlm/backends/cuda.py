"""The CUDA C++ back end: the kernels of the inference path, from csrc/cuda/."""

import importlib
from typing import Any

import torch

DEVICE_TYPES = ("cuda",)

try:
    extension: Any = importlib.import_module("fastlm._cuda")
except ImportError as error:
    extension = None
    _import_error = str(error)
else:
    # The extension's functions already have the contract's signatures.
    globals().update({name: getattr(extension, name) for name in extension.KERNELS})


def missing() -> str | None:
    if extension is None:
        return f"it was not built, which needs a working nvcc at install time ({_import_error})"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    return extension.driver_problem() or None


def describe() -> str:
    major, minor = divmod(extension.RUNTIME_VERSION // 10, 100)
    return f"built with CUDA {major}.{minor}"
