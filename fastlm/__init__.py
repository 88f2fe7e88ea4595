"""Fused kernels for PyTorch, with a transformer and a generator built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from fastlm import nn
from fastlm.backends import backend
from fastlm.ops.attention import attention, paged_attention, varlen_attention
from fastlm.ops.cross_entropy import cross_entropy
from fastlm.ops.gated_activation import gated_activation
from fastlm.ops.linear import linear
from fastlm.ops.linear_cross_entropy import linear_cross_entropy
from fastlm.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fastlm.ops.rotary import rotary
from fastlm.ops.sampling import sample, sampling_probs
from fastlm.ops.softmax import log_softmax, softmax
from fastlm.patching import patch, unpatch

if TYPE_CHECKING:
    from fastlm.generation import Chunk, Completion, Generator, KVCache
    from fastlm.models import Transformer

__version__ = "0.1.0"

__all__ = [
    "Chunk",
    "Completion",
    "Generator",
    "KVCache",
    "Transformer",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "backend",
    "cross_entropy",
    "gated_activation",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "nn",
    "paged_attention",
    "patch",
    "rms_norm",
    "rotary",
    "sample",
    "sampling_probs",
    "softmax",
    "unpatch",
    "varlen_attention",
]

# Imported on first use, so that a user of the kernels alone loads nothing but torch.
_LAZY = {
    "Transformer": "fastlm.models",
    "Chunk": "fastlm.generation",
    "Completion": "fastlm.generation",
    "Generator": "fastlm.generation",
    "KVCache": "fastlm.generation",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
