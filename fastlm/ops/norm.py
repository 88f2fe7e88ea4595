"""Layer norm and RMS norm, alone or after a residual add."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm.backends import launch
from fastlm.ops import checks, dispatch
from fastlm.ops.layout import empty_rows, shaped_like, stack, stacks
from fastlm.options import NormOptions
from fastlm.reference import norm as reference


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last dimension.

    x is [..., width]. `weight` and `bias` are [width], in x's dtype or float32. The result is like x.

    Example:
        y = fastlm.layer_norm(torch.randn(8, 768), torch.ones(768), torch.zeros(768))
    """
    return norm(x, None, checked_options(x, weight, bias, eps, True))[0]


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * weight, over the last dimension, rounded once.

    x is [..., width]. `weight` is [width], in x's dtype or float32. The result is like x.

    Example:
        y = fastlm.rms_norm(torch.randn(8, 768), torch.ones(768))
    """
    return norm(x, None, checked_options(x, weight, None, eps, False))[0]


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> tuple[Tensor, Tensor]:
    """(layer_norm(x + residual), x + residual) in one pass.

    `residual` has x's shape, in x's dtype or float32. The sum has the wider of the two dtypes, and the
    normalised result has x's.

    Example:
        update, stream = torch.randn(2, 8, 768)
        normed, stream = fastlm.add_layer_norm(update, stream, torch.ones(768), torch.zeros(768))
    """
    options = checked_options(x, weight, bias, eps, True)
    return norm(x, _companion("residual", residual, x, x.shape), options)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + residual), x + residual) in one pass, with the shapes and dtypes of `add_layer_norm`.

    Example:
        update, stream = torch.randn(2, 8, 768)
        normed, stream = fastlm.add_rms_norm(update, stream, torch.ones(768))
    """
    options = checked_options(x, weight, None, eps, False)
    return norm(x, _companion("residual", residual, x, x.shape), options)


def checked_options(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> NormOptions:
    shape = (checks.check_rows("x", x),)
    if weight is not None:
        weight = _companion("weight", weight, x, shape).resolve_neg().contiguous()
    if bias is not None:
        bias = _companion("bias", bias, x, shape).resolve_neg().contiguous()
    if type(eps) is not float or not 0 <= eps < math.inf:
        eps = checks.number("eps", eps, checks.NOT_NEGATIVE)
    return NormOptions(weight, bias, eps, center)


def _companion(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Checks a parameter or the residual, and returns it in x's dtype or float32."""
    alike = isinstance(tensor, Tensor) and tensor.dtype is x.dtype and tensor.shape == shape
    if alike and ((tensor.is_cpu and x.is_cpu) or tensor.device == x.device):
        return tensor
    checks.check_tensor(name, tensor, shape, checks.companion_dtypes(x.dtype), x.device)
    return tensor.float()


def norm(x: Tensor, residual: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor]:
    """With checked arguments: the result and what was normalised."""
    way = dispatch.route(x, residual, options.weight, options.bias)
    if not x.numel():
        return reference.norm(x, residual, options)
    if way == dispatch.DIRECT:
        xs, residuals = (stack(x), None) if residual is None else stacks(x, residual)
        out, total = _forward(xs, residuals, options)
    elif backward := dispatch.backward_kernel("norm_backward", way, x):
        xs, residuals = (stack(x), None) if residual is None else stacks(x, residual)
        out, total = _Norm.run(xs, residuals, options.weight, options.bias, options, backward)
    else:
        return reference.norm(x, residual, options)
    return shaped_like(out, x), x if total is None else shaped_like(total, x)


def _forward(x: Tensor, residual: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor | None]:
    out = empty_rows(x)
    total = None if residual is None else empty_rows(residual)
    if launch("norm", x, residual, out, total, options):
        return out, total
    out, total = reference.norm(x, residual, options)
    return out, None if residual is None else total


class _Norm(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: NormOptions,
        backward: dispatch.Kernel,
    ) -> tuple[Tensor, Tensor | None]:
        out, total = _forward(x, residual, options)
        ctx.save_for_backward(x if total is None else total, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.call = (options.eps, options.center, x.dtype, backward)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias = ctx.saved_tensors
        eps, center, dtype, backward = ctx.call
        needs_x, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        if grad_out is None:
            grad_input, grad_weight, grad_bias = grad_total, None, None
        elif dispatch.kernel_can_differentiate(grad_out, grad_total):
            grad_input = empty_rows(total)
            grad_weight = torch.empty_like(weight) if needs_weight else None
            grad_bias = torch.empty_like(bias) if needs_bias else None
            grad_total = None if grad_total is None else stack(grad_total)
            options = NormOptions(weight, bias, eps, center)
            backward(total, stack(grad_out), grad_total, grad_input, grad_weight, grad_bias, options)
        else:
            grad_input, grad_weight, grad_bias = dispatch.reference_gradients(
                lambda total, weight, bias: reference.norm(
                    total, None, NormOptions(weight, bias, eps, center)
                ),
                (total, weight, bias),
                (needs_x or needs_residual, needs_weight, needs_bias),
                (grad_out.to(total.dtype), grad_total),
            )
        grad_x = grad_input.to(dtype) if needs_x and grad_input is not None else None
        return grad_x, grad_input if needs_residual else None, grad_weight, grad_bias, None, None
