"""Layer norm and RMS norm, alone or after a residual add."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm.backends import launch
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import contiguous, empty_rows, stacks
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
        weight = contiguous(_companion("weight", weight, x, shape))
    if bias is not None:
        bias = contiguous(_companion("bias", bias, x, shape))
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
        out, total = _forward(x, residual, options)
    elif way == dispatch.TRACED:
        out, total = _registered(x, residual, options)
    elif backward := dispatch.backward_kernel("norm_backward", way, x):
        out, total = _Norm.run(x, residual, options.weight, options.bias, options, backward)
    else:
        return reference.norm(x, residual, options)
    return out, x if total is None else total


def _blank(x: Tensor, residual: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor | None]:
    return empty_rows(x), None if residual is None else empty_rows(residual)


def _forward(x: Tensor, residual: Tensor | None, options: NormOptions) -> tuple[Tensor, Tensor | None]:
    out, total = _blank(x, residual, options)
    if launch("norm", *stacks(x, residual, out, total), options):
        return out, total
    out, total = reference.norm(x, residual, options)
    return out.contiguous(), None if residual is None else total.contiguous()


def _blank_gradients(
    total: Tensor,
    grad_out: Tensor,
    grad_total: Tensor | None,
    options: NormOptions,
    needs_weight: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    weight, bias, _, _ = options
    return (
        empty_rows(total),
        torch.empty_like(weight) if needs_weight and weight is not None else None,
        torch.empty_like(bias) if needs_bias and bias is not None else None,
    )


def _fill_gradients(kernel: dispatch.Kernel, grads: Any, *call: Any) -> None:
    total, grad_out, grad_total, options, _, _ = call
    kernel(*stacks(total, grad_out, grad_total, grads[0]), grads[1], grads[2], options)


def _reference_gradients(*call: Any) -> list[Tensor | None]:
    total, grad_out, grad_total, options, *needed = call
    return dispatch.reference_gradients(
        lambda total, weight, bias: reference.norm(total, None, options._replace(weight=weight, bias=bias)),
        (total, options.weight, options.bias),
        (True, *needed),
        (grad_out.to(total.dtype), grad_total),
    )


class _Norm(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: NormOptions,
        backward: dispatch.Kernel | None,
    ) -> tuple[Tensor, Tensor | None]:
        out, total = (_forward if backward else _registered)(x, residual, options)
        ctx.save_for_backward(x if total is None else total, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.call = (options.eps, options.center, x.dtype, backward)
        return out, total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias = ctx.saved_tensors
        eps, center, dtype, kernel = ctx.call
        needs_x, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
        if grad_out is None:
            grad_input, grad_weight, grad_bias = grad_total, None, None
        else:
            options = NormOptions(weight, bias, eps, center)
            grad_input, grad_weight, grad_bias = _backward(
                kernel, total, grad_out, grad_total, options, needs_weight, needs_bias
            )
        grad_x = grad_input.to(dtype) if needs_x and grad_input is not None else None
        return grad_x, grad_input if needs_residual else None, grad_weight, grad_bias, None, None


_registered = library.define(
    "norm",
    _blank,
    _forward,
    lambda x, residual, options: _Norm.run(x, residual, options.weight, options.bias, options, None),
)
_backward = library.define_backward("norm_backward", _blank_gradients, _fill_gradients, _reference_gradients)
