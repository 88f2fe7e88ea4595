"""The linear layer with everything that a kernel may fuse around it."""

from torch import Tensor
from torch.nn import functional

from fastlm.options import LinearOptions
from fastlm.reference.gated_activation import activate, gated_activation
from fastlm.reference.norm import norm


def linear(x: Tensor, weight: Tensor, options: LinearOptions) -> Tensor:
    """x is [..., in] and weight [out, in]. torch's product accumulates half precision in float32."""
    if options.norm is not None:
        x = norm(x, None, options.norm)[0]
    y = functional.linear(x, weight, options.bias)
    if options.gated:
        width = weight.shape[0] // 2
        y = gated_activation(y[..., :width], y[..., width:], options.activation)
    else:
        y = activate(y, options.activation)
    return y if options.residual is None else y + options.residual
