"""Softmax and log-softmax with a temperature."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm.backends import launch
from fastlm.ops import checks, dispatch
from fastlm.ops.layout import contiguous, empty_rows, rows, shaped_like, stack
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
            if isinstance(temperature, Tensor) and temperature.ndim == x.ndim:
                temperature = temperature.movedim(dim, -1)
            return _softmax(x.movedim(dim, -1), -1, temperature, log).movedim(-1, dim).contiguous()

    if type(temperature) is not float and isinstance(temperature, Tensor):
        temperature = _row_temperatures(temperature, x)
    else:
        temperature = checks.number("temperature", temperature, checks.POSITIVE)
    way = dispatch.route(x, temperature)
    if not x.numel():
        return reference.softmax(x, temperature, log)
    backward = None
    if way != dispatch.DIRECT and not (backward := dispatch.backward_kernel("softmax_backward", way, x)):
        return reference.softmax(x, temperature, log)
    if isinstance(temperature, float):
        xs = stack(x)
    else:
        xs, temperature = rows(x), contiguous(temperature.flatten())
    out = _Softmax.run(xs, temperature, log, backward) if backward else _forward(xs, temperature, log)
    return shaped_like(out, x)


def _row_temperatures(temperature: Tensor, x: Tensor) -> Tensor:
    if temperature.ndim == x.ndim and temperature.shape[-1] == 1:
        temperature = temperature.squeeze(-1)
    temperature = checks.per_row("temperature", temperature, x.shape[:-1], accumulator(x), x.device)
    if not dispatch.can_read(temperature):
        return torch.where(temperature > 0, temperature, math.nan)
    checks.check_values("temperature", temperature, checks.POSITIVE)
    return temperature


def _forward(x: Tensor, temperature: float | Tensor, log: bool) -> Tensor:
    out = empty_rows(x)
    return out if launch("softmax", x, out, temperature, log) else reference.softmax(x, temperature, log)


class _Softmax(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, temperature: float | Tensor, log: bool, backward: dispatch.Kernel
    ) -> Tensor:
        out = _forward(x, temperature, log)
        per_row = isinstance(temperature, Tensor)
        ctx.save_for_backward(out, temperature if per_row else None, x if ctx.needs_input_grad[1] else None)
        ctx.call = (None if per_row else temperature, log, backward)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        out, per_row, x = ctx.saved_tensors
        number, log, backward = ctx.call
        temperature = number if per_row is None else per_row
        if dispatch.kernel_can_differentiate(grad_out):
            grad_x = empty_rows(out)
            backward(out, stack(grad_out), grad_x, temperature, log)
        else:
            grad_x = reference.softmax_backward(out, grad_out, temperature, log)
        grad_temperature = None if x is None else reference.temperature_gradient(x, grad_x, temperature)
        return grad_x, grad_temperature, None, None
