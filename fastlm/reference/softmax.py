"""Softmax and log-softmax with a temperature, over the last dimension."""

import math

import torch
from torch import Tensor

from fastlm.reference.precision import widen, widest


def softmax(x: Tensor, temperature: float | Tensor, log: bool) -> Tensor:
    """A temperature tensor has x's shape without the last dimension."""
    scores = widen(x)
    if x.numel():
        # The largest is taken off first, so that a tiny temperature cannot overflow it.
        scores = scores - scores.detach().amax(-1, keepdim=True)
    if isinstance(temperature, Tensor) or temperature != 1:
        # -inf stays out of the division, where it would make the temperature's gradient NaN.
        hidden = scores == -math.inf
        scores = _divide(scores.masked_fill(hidden, 0), temperature).masked_fill(hidden, -math.inf)
    # torch.softmax adds a row up in one running sum on the CPU, which loses digits over a vocabulary.
    masses = scores.exp()
    total = masses.sum(-1, keepdim=True)
    return (scores - total.log() if log else masses / total).to(x.dtype)


def softmax_backward(out: Tensor, grad_out: Tensor, temperature: float | Tensor, log: bool) -> Tensor:
    """x's gradient, from the output alone."""
    values = widen(out)
    grad = widen(grad_out)
    if log:
        grad = grad - values.exp() * grad.sum(-1, keepdim=True)
    else:
        grad = values * (grad - (values * grad).sum(-1, keepdim=True))
    return _divide(grad, temperature).to(out.dtype)


def temperature_gradient(x: Tensor, grad_x: Tensor, temperature: Tensor) -> Tensor:
    """A row of grad_x sums to zero, so x may be shifted; shifting by its largest keeps rounding small."""
    shifted = widen(x) - x.detach().amax(-1, keepdim=True)
    return -(shifted.masked_fill(shifted == -math.inf, 0) * grad_x).sum(-1) / temperature


def _divide(values: Tensor, temperature: float | Tensor) -> Tensor:
    if isinstance(temperature, Tensor):
        return values / temperature.unsqueeze(-1)
    # torch multiplies by a number's reciprocal, which has to be finite.
    if temperature < torch.finfo(values.dtype).tiny:
        values = values.to(widest(values))
    return values / max(temperature, torch.finfo(values.dtype).tiny)
