"""Rotary position embedding."""

import torch
from torch import Tensor

from fastlm.reference.precision import widen


def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """x is [B,H,L,D]; cos and sin are [1 or B, L, R]. Features from 2R on are copied."""
    pairs = cos.shape[2]
    cos = cos.unsqueeze(1)
    sin = sin.unsqueeze(1)
    values, rest = x.split([2 * pairs, x.shape[3] - 2 * pairs], 3)
    values = widen(values)
    first = values[..., 0::2] if interleaved else values[..., :pairs]
    second = values[..., 1::2] if interleaved else values[..., pairs:]
    turned = [first * cos - second * sin, second * cos + first * sin]
    rotated = torch.stack(turned, 4 if interleaved else 3).reshape(values.shape)
    return torch.cat([rotated.to(x.dtype), rest], 3)
