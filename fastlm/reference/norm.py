"""Layer norm and RMS norm over the last dimension, with the residual add."""

import torch
from torch import Tensor

from fastlm.options import NormOptions
from fastlm.reference.precision import widen


def norm(x: Tensor, residual: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor]:
    """The result in x's dtype, and what was normalised: x, or the rounded x + residual."""
    total = x if residual is None else x + residual
    values = widen(total)
    if options.center:
        values = values - values.mean(-1, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + options.eps)
    if options.weight is not None:
        values = values * options.weight
    if options.bias is not None:
        values = values + options.bias
    return values.to(x.dtype), total
