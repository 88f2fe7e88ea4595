"""Rotary position embedding."""

from typing import Any

from torch import Tensor

from fastlm import backends
from fastlm.ops import checks, dispatch
from fastlm.ops.layout import contiguous, empty_heads, unit_stride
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
            out = empty_heads(x, size)
            if backends.launch("rotary", unit_stride(x), cos, sin, out, interleaved, False):
                return out
        elif way == dispatch.AUTOGRAD and (cos.requires_grad or sin.requires_grad):
            dispatch.leave_kernels("rotary", "cos or sin needs a gradient")
        elif kernel := dispatch.backward_kernel("rotary", way, x):
            return _Rotary.run(x, cos, sin, interleaved, kernel)
    return reference.rotary(x, cos, sin, interleaved)


class _Rotary(dispatch.Function):
    """The gradient of a rotation is the opposite rotation, so one kernel serves both passes."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, kernel: dispatch.Kernel
    ) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.call = (interleaved, kernel)
        out = empty_heads(x, x.shape[3])
        kernel(unit_stride(x), cos, sin, out, interleaved, False)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        interleaved, kernel = ctx.call
        if not dispatch.kernel_can_differentiate(grad_out):
            return reference.rotary(grad_out, cos, -sin, interleaved), None, None, None, None
        grad_x = empty_heads(grad_out, grad_out.shape[3])
        kernel(unit_stride(grad_out), cos, sin, grad_x, interleaved, True)
        return grad_x, None, None, None, None
