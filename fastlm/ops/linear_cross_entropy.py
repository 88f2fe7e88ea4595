"""The cross-entropy of a linear layer, whose logits are formed only a chunk at a time."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastlm import backends
from fastlm.ops import checks, dispatch, library
from fastlm.ops.cross_entropy import (
    Rule,
    checked_rule,
    checked_target,
    classes_last,
    finish,
    reduced_loss,
    row_losses,
)
from fastlm.ops.layout import flat
from fastlm.ops.matmul import add_matmul, linear, matmul
from fastlm.reference import cross_entropy as reference
from fastlm.reference.precision import accumulator, widen, without_autocast

# Logits in one chunk. Every chunk reads and writes the weight's whole gradient, so a GPU wants large ones.
_CHUNK_LOGITS_CPU = 1 << 24
_CHUNK_LOGITS_GPU = 1 << 27


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """cross_entropy(linear(input, linear_weight, linear_bias), target), without ever holding all the logits.

    `input` is [in] or [N,in], `linear_weight` [C,in] or [C,...,in] and `linear_bias` [C] or [C,...], in one
    dtype. The rest is as in `cross_entropy`; `ignore_index=None` is -100. Of `options`, only
    `batch_chunk_size` is read: the loss is always chunked, and always accumulated in float32.

    Example:
        hidden, head = torch.randn(512, 64), torch.randn(50257, 64)
        loss = fastlm.linear_cross_entropy(hidden, head, torch.randint(50257, (512,)))
    """
    if dispatch.any_autocast():
        input, linear_weight, linear_bias = dispatch.autocast(input, linear_weight, linear_bias)
    features = checks.check_rows("input", input)
    if input.ndim > 2:
        raise checks.shape_error("input", input, "[in] or [N,in]")
    checks.check_kind("linear_weight", linear_weight, (input.dtype,), input.device)
    outputs = linear_weight.shape[:-1]
    if not outputs or linear_weight.shape[-1] != features or (input.ndim == 1 and len(outputs) > 1):
        raise checks.shape_error(
            "linear_weight", linear_weight, f"[C, {features}], or [C, ..., {features}] for a batch"
        )
    if linear_bias is not None:
        checks.check_tensor("linear_bias", linear_bias, outputs, (input.dtype,), input.device)
    ignore_index = -100 if ignore_index is None else ignore_index
    target, shape, counted = checked_target(target, (*input.shape[:-1], *outputs), ignore_index, input.device)
    rule = checked_rule(input, outputs[0], weight, ignore_index, reduction, label_smoothing)
    chunk = getattr(options, "batch_chunk_size", None)
    if chunk is None:
        chunk = max(1, (_CHUNK_LOGITS_CPU if input.is_cpu else _CHUNK_LOGITS_GPU) // max(outputs.numel(), 1))
        # Whole tiles of the products, where a chunk has room for one.
        chunk = chunk // 64 * 64 or chunk
    chunk = checks.integer("batch_chunk_size", chunk, 1)

    x = input if input.ndim == 2 else flat(input)
    way = dispatch.route(x, linear_weight, linear_bias, target, weight)
    if way == dispatch.REFERENCE or len(outputs) > 1 or not x.shape[0] or not rule.suits_kernel(target):
        if x.shape[0]:
            dispatch.leave_kernels(
                "cross_entropy", "it is transformed, or has more than class ids and fixed weights"
            )
        recompute = way in (dispatch.AUTOGRAD, dispatch.TRACED) or torch.compiler.is_dynamo_compiling()
        loss = _composed(x, linear_weight, linear_bias, target, rule, chunk, recompute)
    elif way != dispatch.TRACED and 2 * x.shape[0] <= chunk:
        # The logits and their gradient fit in one chunk, and the weight's needs no float32 copy.
        if way == dispatch.AUTOGRAD and counted != x.shape[0]:
            x = _without_ignored(x, target, rule)
        loss = reduced_loss(linear(x, linear_weight, linear_bias), target, counted, rule, reduction)
        return loss.reshape(shape) if reduction == "none" else loss
    elif way == dispatch.DIRECT:
        loss = _sweep(x, linear_weight, linear_bias, target, rule, chunk, _NOTHING, None)[0]
    elif way == dispatch.TRACED:
        loss = _registered(x, linear_weight, linear_bias, target, rule, chunk, reduction != "none")
    else:
        sweep = functools.partial(_sweep, backward=backends.find("cross_entropy_backward", x))
        loss = _LinearCrossEntropy.run(
            x, linear_weight, linear_bias, target, rule, chunk, reduction != "none", sweep
        )
    return (
        loss.reshape(shape) if reduction == "none" else finish(loss.sum(), target, counted, rule, reduction)
    )


def _without_ignored(x: Tensor, target: Tensor, rule: Rule) -> Tensor:
    """An ignored row is zeroed, or a NaN in it would reach the weight's gradient."""
    return x.masked_fill((target == rule.ignore_index).unsqueeze(1), 0)


def _composed(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, rule: Rule, chunk: int, recompute: bool
) -> Tensor:
    """Every row's loss from differentiable parts. With `recompute`, autograd keeps no chunk's logits."""

    def losses(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        logits = functional.linear(
            x, flat(weight).to(x.dtype), None if bias is None else bias.flatten().to(x.dtype)
        )
        return rule.losses(classes_last(logits.unflatten(1, weight.shape[:-1])), target)

    run = (
        functools.partial(checkpoint, losses, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else losses
    )
    # Widened once, so that the chunks' gradients add up in float32.
    parameters = (widen(weight), None if bias is None else widen(bias))
    pairs = zip(x.split(chunk), target.split(chunk * weight.shape[1:-1].numel()), strict=True)
    return torch.cat([run(rows, *parameters, targets) for rows, targets in pairs])


class _Needed(NamedTuple):
    x: bool
    weight: bool
    bias: bool


_NOTHING = _Needed(False, False, False)


def _blank_sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    rule: Rule,
    chunk: int,
    needed: _Needed,
    grad_loss: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    def zeros(need: bool, shape: torch.Size) -> Tensor | None:
        return x.new_zeros(shape, dtype=accumulator(x)) if need else None

    loss = x.new_empty(x.shape[0], dtype=accumulator(x))
    return (
        loss,
        zeros(needed.x, x.shape),
        zeros(needed.weight, weight.shape),
        zeros(needed.bias, weight.shape[:1]),
    )


def _sweep(*call: Any, backward: dispatch.Kernel | None = None) -> tuple[Any, ...]:
    """One pass over the chunks: each row's loss, and the needed float32 gradients of x, weight and bias."""
    x, weight, bias, target, rule, chunk, needed, grad_loss = call
    loss, grad_x, grad_weight, grad_bias = _blank_sweep(*call)
    dtype = loss.dtype
    row_weights = rule.row_weights(target).to(dtype)
    row_grads = row_weights if grad_loss is None else row_weights * grad_loss
    with without_autocast(x):
        for start in range(0, x.shape[0], chunk):
            part = slice(start, start + chunk)
            rows = _without_ignored(x[part], target[part], rule)
            logits = matmul(rows, weight, bias)
            loss[part], stats = row_losses(logits, target[part], rule)
            settings = (rule.ignore_index, rule.smoothing)
            if any(needed) and (stats is None or backward is None):
                logits = reference.cross_entropy_backward(logits, target[part], row_grads[part], *settings)
            elif any(needed) and backward:
                backward(logits, target[part], stats, row_grads[part], logits, *settings)
            if grad_x is not None:
                add_matmul(grad_x[part], logits, weight.T)
            if grad_weight is not None:
                add_matmul(grad_weight, logits.T, rows.T)
            if grad_bias is not None:
                grad_bias += logits.sum(0, dtype=dtype)
            del logits  # or two chunks would be held at once
    return loss * row_weights, grad_x, grad_weight, grad_bias


class _LinearCrossEntropy(dispatch.Function):
    """Gives each row's loss, or for a reduction their sum. The sum's gradients are known up to one factor, so
    they are formed in the forward pass, from the same logits: three products instead of four."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        x, weight, bias, target, rule, chunk, summed, sweep = call
        needed = _Needed(*ctx.needs_input_grad[:3]) if summed else _NOTHING
        loss, *grads = (sweep or _registered_sweep)(x, weight, bias, target, rule, chunk, needed, None)
        ctx.save_for_backward(x, weight, bias, target, *grads)
        ctx.call = (rule, chunk, summed, sweep)
        return loss.sum() if summed else loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, *grads = ctx.saved_tensors
        rule, chunk, summed, sweep = ctx.call
        needed = _Needed(*ctx.needs_input_grad[:3])
        way = dispatch.backward_route(grad_loss)
        eager = sweep and way == dispatch.DIRECT
        if way == dispatch.REFERENCE:
            grads = dispatch.reference_gradients(
                lambda *inputs: [_composed(*inputs, target, rule, chunk, False)],  # type: ignore[call-arg]
                (x, weight, bias),
                needed,
                [grad_loss.expand(x.shape[0])],
            )
        elif summed:
            # Unless another backward pass may follow, the weight's gradient need not be held twice.
            in_place = eager and not torch._C._autograd._get_current_graph_task_keep_graph()
            scale = Tensor.mul_ if in_place else Tensor.mul
            grads = [grad if grad is None else scale(grad, grad_loss) for grad in grads]
        else:
            sweep = sweep if eager else _registered_sweep
            _, *grads = sweep(x, weight, bias, target, rule, chunk, needed, grad_loss)
        return *(grad if grad is None else grad.to(x.dtype) for grad in grads), None, None, None, None, None


def _blank(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, rule: Rule, chunk: int, summed: bool
) -> Tensor:
    return x.new_empty(() if summed else x.shape[:1], dtype=torch.float32)


def _forward(*call: Any) -> Tensor:
    *inputs, summed = call
    loss = _sweep(*inputs, _NOTHING, None)[0]
    return loss.sum() if summed else loss


_registered = library.define(
    "linear_cross_entropy", _blank, _forward, lambda *call: _LinearCrossEntropy.run(*call, None)
)
_registered_sweep = library.define(
    "linear_cross_entropy_sweep",
    _blank_sweep,
    lambda *call: _sweep(*call, backward=backends.find("cross_entropy_backward", call[0])),
)
