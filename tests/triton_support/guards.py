"""Outputs between guard values, since neither the interpreter nor a GPU notices a store out of bounds."""

import contextlib
import math

import torch

MARGIN = 64
GUARD = 77.0


@contextlib.contextmanager
def guarded(*shape, dtype=torch.float32):
    """Yields a contiguous tensor of NaN, and then checks that nothing was stored beside it."""
    memory = torch.full((math.prod(shape) + 2 * MARGIN,), GUARD, dtype=dtype)
    yield memory[MARGIN:-MARGIN].fill_(math.nan).view(shape)
    assert (memory[:MARGIN] == GUARD).all(), "a store fell before the output"
    assert (memory[-MARGIN:] == GUARD).all(), "a store fell after the output"
