"""torch.nn on fastlm's kernels. Any name that is not defined here is torch's, so one import is enough.

Example:
    from fastlm import nn
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
"""

from typing import Any

import torch

from fastlm.nn import functional
from fastlm.nn.attention import MultiheadAttention
from fastlm.nn.modules import GELU, CrossEntropyLoss, LayerNorm, Linear, LogSoftmax, RMSNorm, SiLU, Softmax
from fastlm.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "MultiheadAttention",
    "RMSNorm",
    "SiLU",
    "Softmax",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "functional",
]


def __getattr__(name: str) -> Any:
    return getattr(torch.nn, name)
