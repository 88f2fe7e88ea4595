"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from fastlm import backends
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import contiguous, empty_heads, lay_out_like, unit_stride
from fastlm.reference import rotary as reference
from fastlm.reference.precision import accumulator


def rotary(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features of x [B,H,L,D] by the angles whose `cos` and `sin` are [L,R] or [B,L,R].

    Pair i is the features (i, i + R), or (2i, 2i + 1) if `interleaved`. Features from 2R on are copied. The
    tables may have any floating dtype; the result is like x.

    Example:
        angles = torch.arange(128)[:, None] * 10000 ** -(torch.arange(32) / 32)
        q = fastlm.rotary(torch.randn(2, 8, 128, 64), angles.cos(), angles.sin())
    """
    checks.check_kind("x", x, checks.FLOATING)
    if x.ndim != 4:
        raise checks.shape_error("x", x, "[B,H,L,D]")
    batch, _, length, size = x.shape
    checks.check_kind("cos", cos, checks.FLOATING, x.device)
    if cos.shape[:-1] not in ((length,), (1, length), (batch, length)) or 2 * cos.shape[-1] > size:
        raise checks.shape_error("cos", cos, f"[{length}, R] or [{batch}, {length}, R] with R <= {size // 2}")
    checks.check_tensor("sin", sin, cos.shape, checks.FLOATING, x.device)
    if cos.ndim == 2:
        cos = cos.unsqueeze(0)
        sin = sin.unsqueeze(0)
    cos = contiguous(cos.to(accumulator(x)))
    sin = contiguous(sin.to(accumulator(x)))
    interleaved = bool(interleaved)

    way = dispatch.route(x, cos, sin)
    if x.numel() and cos.numel():
        if way == dispatch.DIRECT:
            return _forward(x, cos, sin, interleaved, False)
        if dispatch.need_gradient(cos, sin):
            dispatch.leave_kernels("rotary", "cos or sin needs a gradient")
        elif way == dispatch.TRACED:
            return _registered(x, cos, sin, interleaved, False)
        elif kernel := dispatch.backward_kernel("rotary", way, x):
            return _Rotary.run(x, cos, sin, interleaved, False, kernel)
    return reference.rotary(x, cos, sin, interleaved)


def _blank(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool) -> Tensor:
    return empty_heads(x, x.shape[3])


def _forward(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    inverse: bool,
    kernel: dispatch.Kernel | None = None,
) -> Tensor:
    kernel = kernel or backends.find("rotary", x)
    if kernel is None:
        return lay_out_like(x, reference.rotary(x, cos, -sin if inverse else sin, interleaved))
    out = empty_heads(x, x.shape[3])
    kernel(unit_stride(x), cos, sin, out, interleaved, inverse)
    return out


class _Rotary(dispatch.Function):
    """The gradient of a rotation is the opposite rotation, so one kernel serves both passes."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        _, cos, sin, interleaved, inverse, kernel = call
        ctx.save_for_backward(cos, sin)
        ctx.call = (interleaved, not inverse, kernel)
        return _forward(*call) if kernel else _registered(*call[:-1])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[1:]):
            raise RuntimeError("rotary was traced with a fixed cos and sin, and now they need a gradient")
        cos, sin = ctx.saved_tensors
        interleaved, inverse, kernel = ctx.call
        way = dispatch.backward_route(grad_out)
        if way == dispatch.DIRECT:
            grad = _forward(grad_out, cos, sin, interleaved, inverse, kernel)
        elif way == dispatch.TRACED:
            grad = _registered(grad_out, cos, sin, interleaved, inverse)
        else:
            grad = reference.rotary(grad_out, cos, -sin if inverse else sin, interleaved)
        return grad, None, None, None, None, None


_registered = library.define("rotary", _blank, _forward, lambda *call: _Rotary.run(*call, None))
