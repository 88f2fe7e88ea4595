"""The product under the linear layers, by the fastest kernel: ours on the CPU, and cuBLAS on a GPU."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from fastlm import backends
from fastlm.ops import dispatch, library
from fastlm.ops.layout import contiguous, flat

# Up to so many multiply-adds, an autograd Function costs more than our product saves.
FEW_WITH_GRADIENTS = 1 << 20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's `linear`, for checked arguments."""
    if not x.is_cpu:
        return functional.linear(x, weight, bias)
    if dispatch.any_autocast():
        x, weight, bias = dispatch.autocast(x, weight, bias)
    way = dispatch.route(x, weight, bias)
    alike = weight.dtype is x.dtype and (bias is None or bias.dtype is x.dtype)
    if way == dispatch.REFERENCE or not (alike and x.numel() and weight.shape[0]):
        return _torch_linear(x, weight, bias)
    if way == dispatch.AUTOGRAD and (
        not backends.candidates(x) or dispatch.is_small(x.numel() * weight.shape[0], FEW_WITH_GRADIENTS)
    ):
        return _torch_linear(x, weight, bias)
    rows = x if x.ndim == 2 else flat(x)
    if way == dispatch.DIRECT:
        y = matmul(rows, weight, bias)
    elif way == dispatch.AUTOGRAD:
        y = _Linear.run(rows, weight, bias, matmul)
    else:
        y = _registered(rows, weight, bias)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], weight.shape[0])


def _blank(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b.T + bias for matrices that are not empty, outside autograd."""
    if a.is_cpu:
        out = _blank(a, b, bias)
        if _launch(a, b, None if bias is None else contiguous(bias), out, False):
            return out
    return _torch_linear(a, b, bias)


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b.T, where `total` is contiguous and may be float32 beside half precision."""
    if a.is_cpu and _launch(a, b, None, total, True):
        return
    if total.dtype == a.dtype:
        total.addmm_(a, b.T)
    else:
        total += a @ b.T


def _torch_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # On the CPU, torch's bfloat16 product reads one element past a strided row of odd length, NaN or not.
    return functional.linear(x.contiguous() if x.is_cpu else x, weight, bias)


def _launch(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, adds: bool) -> bool:
    filled = a.numel() > 0 and b.numel() > 0
    return filled and backends.launch("matmul", _operand(a), _operand(b), bias, out, adds)


def _operand(matrix: Tensor) -> Tensor:
    return (
        matrix
        if (matrix.is_contiguous() or 1 in matrix.stride()) and not matrix.is_neg()
        else contiguous(matrix)
    )


class _Linear(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: dispatch.Kernel | None
    ) -> Tensor:
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        ctx.by_columns = weight.stride(1) != 1
        return (kernel or _registered)(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        multiply = _PRODUCTS[dispatch.backward_route(grad, x, weight)]
        grad_weight = None
        if x is not None:
            # In the weight's own layout, or autograd would copy it into that.
            grad_weight = multiply(x.T, grad.T, None).T if ctx.by_columns else multiply(grad.T, x.T, None)
        return (
            None if weight is None else multiply(grad, weight.T, None),
            grad_weight,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


_registered = library.define("linear", _blank, matmul, lambda *call: _Linear.run(*call, None))
_PRODUCTS: dict[int, dispatch.Kernel] = {
    dispatch.DIRECT: matmul,
    dispatch.TRACED: _registered,
    dispatch.REFERENCE: _torch_linear,
}
