"""The forward and backward passes of attention, on checked arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm import backends
from fastlm.ops import dispatch, library
from fastlm.ops.attention_checks import check_cache_values
from fastlm.ops.layout import contiguous, empty_heads, lay_out_like, unit_stride
from fastlm.options import AttentionOptions
from fastlm.reference import attention as reference

Results = tuple[Tensor, Tensor | None]  # the output and the log-sum-exp

_PLAIN = {type(None), int, float}  # isinstance is slow to say that these are no tensors


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool) -> Results:
    slopes = options.alibi_slopes
    way = dispatch.route(q, k, v, options.mask, options.key_mask, options.bias, slopes, options.sinks)
    if q.numel() and v.numel():
        if way == dispatch.DIRECT:
            return forward(q, k, v, options, return_lse)
        if slopes is not None and dispatch.need_gradient(slopes):
            dispatch.leave_kernels("attention", "alibi_slopes needs a gradient")
        elif way == dispatch.TRACED:
            return _registered(q, k, v, options, return_lse)
        elif backward := dispatch.backward_kernel("attention_backward", way, q):
            return _differentiate(q, k, v, options, return_lse, backward)
    return by_reference(q, k, v, options, return_lse)


def by_reference(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool) -> Results:
    out, lse = reference.attention(q, k, v, options, return_lse)
    return lay_out_like(q, out), lse


def blank(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool) -> Results:
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None
    if lse is not None and _may_leave_rows(q, options):
        lse.fill_(-math.inf)
    return _output(q, v.shape[3], options), lse


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    return_lse: bool,
    saved: list[Any] | None = None,
) -> Results:
    out, lse = blank(q, k, v, options, return_lse)
    if backends.launch("attention", unit_stride(q), unit_stride(k), unit_stride(v), out, lse, options, saved):
        return out, lse
    check_cache_values(k, options, None)
    return by_reference(q, k, v, options, return_lse)


def _may_leave_rows(q: Tensor, options: AttentionOptions) -> bool:
    """A GPU's cu_seqlens are not checked, so there may be rows that no sequence owns and no kernel writes."""
    return options.query_starts is not None and not q.is_cpu


def _output(like: Tensor, size: int, options: AttentionOptions) -> Tensor:
    out = empty_heads(like, size)
    return out.zero_() if _may_leave_rows(like, options) else out


def _blank_stats(q: Tensor) -> Tensor:
    return q.new_empty((*q.shape[:3], 2), dtype=torch.float32)


def _blank_with_stats(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    return *blank(q, k, v, options, return_lse), _blank_stats(q)


def _forward_with_stats(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    dispatch.require_kernel_statistics("attention")
    saved: list[Any] = []
    out, lse = forward(q, k, v, options, return_lse, saved)
    return out, lse, saved[0] if saved else _blank_stats(q).zero_()


def _blank_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    options: AttentionOptions,
    needs_bias: bool,
    needs_sinks: bool,
    stats: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    bias, sinks = options.bias, options.sinks
    return (
        _output(q, q.shape[3], options),
        _output(k, k.shape[3], options),
        _output(v, v.shape[3], options),
        bias.new_empty(bias.shape) if needs_bias and bias is not None else None,
        torch.empty_like(sinks) if needs_sinks and sinks is not None else None,
    )


def _fill_gradients(kernel: dispatch.Kernel, grads: Any, *call: Any) -> None:
    q, k, v, out, lse, grad_out, grad_lse, options, _, needs_sinks, stats = call
    delta = q.new_empty(q.shape[:3], dtype=torch.float32)
    grad_lse = None if grad_lse is None else contiguous(grad_lse)
    inputs = (unit_stride(q), unit_stride(k), unit_stride(v), out, unit_stride(grad_out), grad_lse)
    kernel(*inputs, grads[:4], delta, options, [stats])
    if needs_sinks:
        # A sink is a key whose value is zero, so its score's gradient is -weight * delta.
        weights = (options.sinks.unsqueeze(1) - lse).exp()
        grads[4].copy_(torch.where(lse == -math.inf, 0, -weights * delta).sum((0, 2)))


def _reference_gradients(*call: Any) -> list[Tensor | None]:
    q, k, v, _, _, grad_out, grad_lse, options, needs_bias, needs_sinks, _ = call
    return dispatch.reference_gradients(
        lambda q, k, v, bias, sinks: reference.attention(
            q, k, v, options._replace(bias=bias, sinks=sinks), grad_lse is not None
        ),
        (q, k, v, options.bias, options.sinks),
        (True, True, True, needs_bias, needs_sinks),
        (grad_out, grad_lse),
    )


def _differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    return_lse: bool,
    backward: dispatch.Kernel | None = None,
) -> Results:
    if options.alibi_slopes is not None and options.alibi_slopes.requires_grad:
        return by_reference(q, k, v, options, return_lse)
    out, lse = _Attention.run(q, k, v, options.bias, options.sinks, options, return_lse, backward)
    return out, lse if return_lse else None


class _Attention(dispatch.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> Results:
        q, k, v, _, _, options, return_lse, ctx.kernel = call
        return_lse = return_lse or ctx.needs_input_grad[4]
        saved: list[Any] = []
        if ctx.kernel:
            out, lse = forward(q, k, v, options, return_lse, saved)
        else:
            out, lse, *saved = _registered_with_stats(q, k, v, options, return_lse)
        stats, *ctx.extras = saved or [None]
        # Every tensor goes through save_for_backward, which notices later writes and serves checkpointing.
        ctx.state = state = [q, k, v, out, lse, stats, *options]
        ctx.places = [
            place for place, item in enumerate(state) if type(item) not in _PLAIN and isinstance(item, Tensor)
        ]
        ctx.save_for_backward(*[state[place] for place in ctx.places])
        for place in ctx.places:
            state[place] = None
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        state = ctx.state.copy()
        for place, tensor in zip(ctx.places, ctx.saved_tensors, strict=True):
            state[place] = tensor
        q, k, v, out, lse, stats, *fields = state
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        call = (q, k, v, out, lse, grad_out, grad_lse, AttentionOptions(*fields), *ctx.needs_input_grad[3:5])
        if stats is None:
            return *_reference_gradients(*call, None), None, None, None

        def with_extras(*arguments: Any) -> None:
            ctx.kernel(*arguments[:-1], [stats, *ctx.extras])

        return *_backward(with_extras if ctx.extras else ctx.kernel, *call, stats), None, None, None


_registered = library.define("attention", blank, forward, _differentiate)
_registered_with_stats = library.define("attention_with_stats", _blank_with_stats, _forward_with_stats)
_backward = library.define_backward(
    "attention_backward", _blank_gradients, _fill_gradients, _reference_gradients
)
