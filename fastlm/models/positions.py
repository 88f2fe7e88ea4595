"""Positions that are not learned: the angles of rotary ones, and the table of sinusoidal ones."""

import math

import torch
from torch import Tensor

from fastlm.models.config import Config


def rotary_tables(config: Config, positions: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """cos and sin, float32 [*positions.shape, head size / 2]; None for a model with a position table.

    The angles are rounded to float32, as they were when the checkpoints were trained.
    """
    rotary = config.rotary
    if rotary is None:
        return None, None
    pairs = torch.arange(0, config.head_size, 2, dtype=torch.float32, device=positions.device)
    frequencies = 1.0 / rotary.theta ** (pairs / config.head_size)
    slowed = frequencies / rotary.factor
    if rotary.original_context is not None:
        turns = frequencies * (rotary.original_context / (2 * math.pi))
        kept = (turns - rotary.low_turns) / (rotary.high_turns - rotary.low_turns)
        slowed = torch.lerp(slowed, frequencies, kept.clamp(0, 1))
    angles = positions.unsqueeze(-1).float() * slowed
    return angles.cos(), angles.sin()


def sinusoids(length: int, width: int) -> Tensor:
    """[length, width]: sines in even columns and cosines in odd ones, at wavelengths up to 10000 * 2 pi."""
    frequencies = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float32) / width)
    angles = torch.arange(length).unsqueeze(-1) * frequencies
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width]
