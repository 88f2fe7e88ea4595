"""Softmax and log-softmax with a temperature."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm.backends import candidates, find, launch
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import contiguous, empty_rows, stacks
from fastlm.reference import softmax as reference
from fastlm.reference.precision import accumulator


def softmax(x: Tensor, dim: int = -1, *, temperature: float | Tensor = 1.0) -> Tensor:
    """softmax(x / temperature) along `dim`, in x's shape and dtype.

    `temperature` is above 0. As a tensor it has one value for each row, with `dim` left out or of size 1; it
    may broadcast, and it gets a gradient. A row with NaN, +inf or only -inf gives NaN, as in torch.

    Example:
        probs = fastlm.softmax(torch.randn(4, 50257), temperature=0.8)
    """
    return _softmax(x, dim, temperature, False)


def log_softmax(x: Tensor, dim: int = -1, *, temperature: float | Tensor = 1.0) -> Tensor:
    """log(softmax(x / temperature)) along `dim`, with the arguments of `softmax`.

    Example:
        log_probs = fastlm.log_softmax(torch.randn(4, 50257))
    """
    return _softmax(x, dim, temperature, True)


def _softmax(x: Tensor, dim: int, temperature: float | Tensor, log: bool) -> Tensor:
    checks.check_kind("x", x, checks.FLOATING)
    if dim != -1 or not x.ndim:
        dimensions = max(x.ndim, 1)
        dim = checks.integer("dim", dim, -dimensions, dimensions - 1)
        if not x.ndim:
            return _softmax(x.unsqueeze(0), -1, temperature, log).squeeze(0)
        if dim not in (-1, x.ndim - 1):
            # With nothing after it in a batch, the dimension is as good as the last.
            if _has_column_kernel(x, temperature) and (dim % x.ndim == 0 or x.shape[dim:][1:].numel() > 1):
                return _along_columns(x, dim, checks.number("temperature", temperature, checks.POSITIVE), log)
            if isinstance(temperature, Tensor) and temperature.ndim == x.ndim:
                temperature = temperature.movedim(dim, -1)
            return _softmax(x.movedim(dim, -1), -1, temperature, log).movedim(-1, dim).contiguous()

    if type(temperature) is not float and isinstance(temperature, Tensor):
        temperature = _row_temperatures(temperature, x)
    else:
        temperature = checks.number("temperature", temperature, checks.POSITIVE)
    way = dispatch.route(x, temperature)
    if x.numel():
        if way == dispatch.DIRECT:
            return _forward(x, temperature, log)
        if way == dispatch.TRACED:
            return _registered(x, temperature, log)
        if backward := dispatch.backward_kernel("softmax_backward", way, x):
            return _Softmax.run(x, temperature, log, backward)
    return reference.softmax(x, temperature, log)


def _has_column_kernel(x: Tensor, temperature: float | Tensor) -> bool:
    if isinstance(temperature, Tensor) or not dispatch.can_read(x):
        return False
    return x.numel() > 0 and "cpu" in candidates(x)


def _along_columns(x: Tensor, dim: int, temperature: float, log: bool) -> Tensor:
    if x.ndim != 2:
        blocks = contiguous(x).view(x.shape[:dim].numel(), x.shape[dim], -1)
        return _on_columns(blocks, temperature, log).view_as(x)
    return _on_columns(contiguous(x), temperature, log)


def _on_columns(x: Tensor, temperature: float, log: bool) -> Tensor:
    kernel = find("softmax_columns", x)
    if dispatch.need_gradient(x):
        return _SoftmaxColumns.run(x, temperature, log, kernel)
    return _run_on_columns(kernel, x, None, temperature, log)


def _run_on_columns(kernel: Any, x: Tensor, grad_out: Tensor | None, temperature: float, log: bool) -> Tensor:
    out = torch.empty_like(x)
    kernel(x, grad_out, out, temperature, log)
    return out


class _SoftmaxColumns(dispatch.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, temperature: float, log: bool, kernel: dispatch.Kernel) -> Tensor:
        out = _run_on_columns(kernel, x, None, temperature, log)
        ctx.save_for_backward(out)
        ctx.call = (kernel, temperature, log)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        (out,) = ctx.saved_tensors
        kernel, *settings = ctx.call
        if dispatch.backward_route(grad_out) == dispatch.DIRECT:
            return _run_on_columns(kernel, out, contiguous(grad_out), *settings), None, None, None
        return reference.softmax_backward(out.mT, grad_out.mT, *settings).mT, None, None, None


def _row_temperatures(temperature: Tensor, x: Tensor) -> Tensor:
    if temperature.ndim == x.ndim and temperature.shape[-1] == 1:
        temperature = temperature.squeeze(-1)
    temperature = checks.per_row("temperature", temperature, x.shape[:-1], accumulator(x), x.device)
    if not dispatch.can_read(temperature):
        return torch.where(temperature > 0, temperature, math.nan)
    checks.check_values("temperature", temperature, checks.POSITIVE)
    return temperature


def _for_kernel(temperature: float | Tensor) -> float | Tensor:
    return temperature if isinstance(temperature, float) else contiguous(temperature.flatten())


def _blank(x: Tensor, temperature: float | Tensor, log: bool) -> Tensor:
    return empty_rows(x)


def _forward(x: Tensor, temperature: float | Tensor, log: bool) -> Tensor:
    out = empty_rows(x)
    if launch("softmax", *stacks(x, out), _for_kernel(temperature), log):
        return out
    return reference.softmax(x, temperature, log).contiguous()


def _blank_gradients(out: Tensor, grad_out: Tensor, temperature: float | Tensor, log: bool) -> tuple[Tensor]:
    return (empty_rows(out),)


def _fill_gradients(kernel: dispatch.Kernel, grads: tuple[Tensor], *call: Any) -> None:
    out, grad_out, temperature, log = call
    kernel(*stacks(out, grad_out, *grads), _for_kernel(temperature), log)


class _Softmax(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, temperature: float | Tensor, log: bool, backward: dispatch.Kernel | None
    ) -> Tensor:
        out = (_forward if backward else _registered)(x, temperature, log)
        per_row = not isinstance(temperature, float)
        ctx.save_for_backward(out, temperature if per_row else None, x if ctx.needs_input_grad[1] else None)
        ctx.call = (None if per_row else temperature, log, backward)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, per_row, x = ctx.saved_tensors
        number, log, kernel = ctx.call
        temperature = number if per_row is None else per_row
        (grad_x,) = _backward(kernel, out, grad_out, temperature, log)
        grad_temperature = None if x is None else reference.temperature_gradient(x, grad_x, temperature)
        return grad_x, grad_temperature, None, None


_registered = library.define("softmax", _blank, _forward, lambda *call: _Softmax.run(*call, None))
_backward = library.define_backward(
    "softmax_backward", _blank_gradients, _fill_gradients, lambda *call: [reference.softmax_backward(*call)]
)
