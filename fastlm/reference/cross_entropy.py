"""Cross-entropy of rows of logits [rows,C], before any reduction."""

import math

import torch
from torch import Tensor

from fastlm.reference.precision import widen


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, smoothing: float, weight: Tensor | None = None
) -> Tensor:
    """The loss [rows] for class ids [rows] or probabilities [rows,C], with an optional weight [C] a class.

    An ignored row gives 0 and a zero gradient whatever it holds, and an id out of range gives NaN.
    """
    classes = logits.shape[1]
    if target.is_floating_point():
        blend = widen(target) * (1 - smoothing) + smoothing / classes
        return (_class_losses(logits, weight) * blend).sum(1)
    ignored = target == ignore_index
    inside = target.clamp(0, classes - 1)
    losses = _class_losses(logits.masked_fill(ignored.unsqueeze(1), 0), weight)
    loss = losses.gather(1, inside.unsqueeze(1)).squeeze(1)
    if smoothing:
        loss = loss * (1 - smoothing) + losses.mean(1) * smoothing
    return loss.masked_fill(target != inside, math.nan).masked_fill(ignored, 0)


def cross_entropy_backward(
    logits: Tensor, target: Tensor, grad_loss: Tensor, ignore_index: int, smoothing: float
) -> Tensor:
    """The logits' gradient for class ids without weights. Works in place, so it is not differentiable."""
    classes = logits.shape[1]
    grad = torch.softmax(widen(logits), 1)
    if smoothing:
        grad -= smoothing / classes
    inside = target.clamp(0, classes - 1).unsqueeze(1)
    grad.scatter_(1, inside, grad.gather(1, inside) - (1 - smoothing))
    grad *= grad_loss.unsqueeze(1)
    return grad.masked_fill_((target == ignore_index).unsqueeze(1), 0).to(logits.dtype)


def _class_losses(logits: Tensor, weight: Tensor | None) -> Tensor:
    losses = -torch.log_softmax(widen(logits), 1)
    return losses if weight is None else losses * weight
