"""Cross-entropy, of logits or of a linear layer whose logits are formed only a chunk at a time."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastlm import backends
from fastlm.ops import checks, dispatch
from fastlm.ops.layout import contiguous, empty_rows, flat, unit_stride
from fastlm.ops.matmul import add_matmul, matmul
from fastlm.reference import cross_entropy as reference
from fastlm.reference.precision import accumulator, widen, without_autocast

# Logits in one chunk. Every chunk reads and writes the weight's whole gradient, so a GPU wants large ones.
_CHUNK_LOGITS_CPU = 1 << 24
_CHUNK_LOGITS_GPU = 1 << 27


# So few class ids are read faster as a list than by tensor operations.
_FEW_TARGETS = 128
_TARGET_DTYPES = (torch.int64, torch.int32, torch.uint8, *checks.FLOATING)


class _Rule(NamedTuple):
    """How a row of logits and its target become a loss."""

    weight: Tensor | None
    ignore_index: int
    smoothing: float

    def suits_kernel(self, target: Tensor) -> bool:
        """The kernel knows no class weights, but without smoothing they only scale each row's loss."""
        if self.weight is not None and (self.smoothing or self.weight.requires_grad):
            return False
        return not target.is_floating_point()

    def row_weights(self, target: Tensor) -> Tensor:
        """What each class id counts for in the mean."""
        counted = target != self.ignore_index
        if self.weight is None:
            return counted.float()
        return torch.where(counted, self.weight[target.clamp(0, self.weight.shape[0] - 1)], 0)

    def losses(self, logits: Tensor, target: Tensor) -> Tensor:
        return reference.cross_entropy(logits, target, self.ignore_index, self.smoothing, self.weight)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """torch.nn.functional.cross_entropy, except that the loss of half-precision logits is float32.

    `input` is [C], [N,C] or [N,C,...]. `target` holds class ids, in that shape without C, or probabilities,
    in that shape. `weight` is [C]. An id out of range raises on the CPU and gives NaN on a GPU.

    Example:
        loss = fastlm.cross_entropy(torch.randn(8, 50257), torch.randint(50257, (8,)))
    """
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        warnings.warn(f"size_average and reduce are deprecated; pass reduction={reduction!r}", stacklevel=2)
    checks.check_rows("input", input)
    target, shape = _checked_target(target, input.shape, ignore_index, input.device)
    rule = _checked_rule(
        input, input.shape[min(1, input.ndim - 1)], weight, ignore_index, reduction, label_smoothing
    )
    logits = _classes_last(input)
    way = dispatch.route(input, target, weight)
    loss = None
    if logits.numel() and not rule.suits_kernel(target):
        dispatch.leave_kernels("cross_entropy", "it has probabilities, or class weights smoothed or trained")
    elif logits.numel() and way == dispatch.DIRECT:
        loss = _forward(unit_stride(logits), target, rule)[0]
    elif logits.numel() and (backward := dispatch.backward_kernel("cross_entropy_backward", way, input)):
        loss = _CrossEntropy.run(unit_stride(logits), target, rule, backward)
    if loss is None:
        loss = rule.losses(logits, target)
    elif weight is not None:
        loss = loss * rule.row_weights(target)
    return loss.reshape(shape) if reduction == "none" else _finish(loss.sum(), target, rule, reduction)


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
    target, shape = _checked_target(target, (*input.shape[:-1], *outputs), ignore_index, input.device)
    rule = _checked_rule(input, outputs[0], weight, ignore_index, reduction, label_smoothing)
    chunk = getattr(options, "batch_chunk_size", None)
    if chunk is None:
        chunk = max(1, (_CHUNK_LOGITS_CPU if input.is_cpu else _CHUNK_LOGITS_GPU) // max(outputs.numel(), 1))
        # Whole tiles of the products, where a chunk has room for one.
        chunk = chunk // 64 * 64 or chunk
    chunk = checks.integer("batch_chunk_size", chunk, 1)

    x = flat(input)
    way = dispatch.route(x, linear_weight, linear_bias, target, weight)
    if way == dispatch.REFERENCE or len(outputs) > 1 or not x.shape[0] or not rule.suits_kernel(target):
        if x.shape[0]:
            dispatch.leave_kernels(
                "cross_entropy", "it is traced, or has more than class ids and fixed weights"
            )
        recompute = way == dispatch.AUTOGRAD or torch.compiler.is_dynamo_compiling()
        loss = _composed(x, linear_weight, linear_bias, target, rule, chunk, recompute)
    elif way == dispatch.DIRECT:
        loss = _sweep(x, linear_weight, linear_bias, target, rule, chunk)[0]
    else:
        backward = backends.find("cross_entropy_backward", x)
        loss = _LinearCrossEntropy.run(
            x, linear_weight, linear_bias, target, rule, chunk, reduction, backward
        )
    return loss.reshape(shape) if reduction == "none" else _finish(loss.sum(), target, rule, reduction)


def _classes_last(tensor: Tensor) -> Tensor:
    """[C], [N,C] or [N,C,...] as [rows,C]."""
    return tensor if tensor.ndim == 2 else flat(tensor.movedim(1, -1) if tensor.ndim > 2 else tensor)


def _checked_target(
    target: Tensor, logits_shape: tuple[int, ...], ignore_index: int, device: torch.device
) -> tuple[Tensor, tuple[int, ...]]:
    """The target as int64 [rows] or probabilities [rows,C], and the shape of the unreduced loss."""
    checks.check_kind("target", target, _TARGET_DTYPES, device)
    checks.integer("ignore_index", ignore_index, -(1 << 63), (1 << 63) - 1)
    axis = min(1, len(logits_shape) - 1)
    classes = logits_shape[axis]
    shape = (*logits_shape[:axis], *logits_shape[axis + 1 :])
    if not classes:
        raise ValueError(f"the logits have shape {list(logits_shape)}; expected at least one class")
    if target.is_floating_point():
        if target.shape != logits_shape:
            raise checks.shape_error(
                "target", target, f"probabilities {list(logits_shape)} or integer class ids"
            )
        if ignore_index >= 0:
            raise ValueError(f"ignore_index is {ignore_index}; expected none when target holds probabilities")
        return _classes_last(target), shape
    if target.shape != shape:
        raise checks.shape_error("target", target, shape)
    target = contiguous(
        target if target.ndim == 1 and target.dtype is torch.int64 else target.flatten().long()
    )
    ids = _listed(target)
    if ids and all(0 <= each < classes or each == ignore_index for each in ids):
        return target, shape
    known = checks.Range(
        f"a class in [0, {classes - 1}] or ignore_index, {ignore_index}",
        lambda ids: ((ids >= 0) & (ids < classes)) | (ids == ignore_index),
    )
    checks.check_values("target", target, known)
    return target, shape


def _listed(target: Tensor) -> list[int]:
    """The class ids, if a list is the quickest way to look at them. Otherwise none."""
    return target.tolist() if dispatch.can_read(target) and target.shape[0] <= _FEW_TARGETS else []


def _checked_rule(
    input: Tensor, classes: int, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> _Rule:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    if weight is not None:
        checks.check_tensor("weight", weight, (classes,), checks.FLOATING, input.device)
        weight = weight.to(accumulator(input))
    return _Rule(weight, int(ignore_index), checks.number("label_smoothing", smoothing, checks.FRACTION))


def _finish(total: Tensor, target: Tensor, rule: _Rule, reduction: str) -> Tensor:
    if reduction == "sum":
        return total
    if target.is_floating_point():
        return total / target.shape[0]
    ids = _listed(target) if rule.weight is None else []
    if counted := len(ids) - ids.count(rule.ignore_index):
        return total if counted == 1 else total / counted
    count = rule.row_weights(target).sum()
    # With every row ignored the mean is NaN, as in torch, but the gradients have to stay zero.
    return torch.where(count == 0, torch.nan, total / count.masked_fill(count == 0, 1))


def _forward(logits: Tensor, target: Tensor, rule: _Rule) -> tuple[Tensor, Tensor | None]:
    """The losses without class weights and, if a kernel ran, its statistics."""
    loss = logits.new_empty(logits.shape[0], dtype=torch.float32)
    stats = loss.new_empty(logits.shape[0], 2)
    if backends.launch("cross_entropy", logits, target, loss, stats, rule.ignore_index, rule.smoothing):
        return loss, stats
    return reference.cross_entropy(logits, target, rule.ignore_index, rule.smoothing), None


class _CrossEntropy(dispatch.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, rule: _Rule, backward: dispatch.Kernel) -> Tensor:
        loss, stats = _forward(logits, target, rule)
        ctx.save_for_backward(logits, target, stats)
        ctx.call = (rule._replace(weight=None), backward)
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, stats = ctx.saved_tensors
        rule, backward = ctx.call
        if stats is None or not dispatch.kernel_can_differentiate(grad_loss):
            (grad,) = dispatch.reference_gradients(
                lambda x: [rule.losses(x, target)], [logits], [True], [grad_loss]
            )
        else:
            grad = empty_rows(logits)
            backward(logits, target, stats, contiguous(grad_loss), grad, rule.ignore_index, rule.smoothing)
        return grad, None, None, None


def _composed(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, rule: _Rule, chunk: int, recompute: bool
) -> Tensor:
    """Every row's loss from differentiable parts. With `recompute`, autograd keeps no chunk's logits."""

    def losses(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        logits = functional.linear(
            x, flat(weight).to(x.dtype), None if bias is None else bias.flatten().to(x.dtype)
        )
        return rule.losses(_classes_last(logits.unflatten(1, weight.shape[:-1])), target)

    run = (
        functools.partial(checkpoint, losses, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else losses
    )
    # Widened once, so that the chunks' gradients add up in float32.
    parameters = (widen(weight), None if bias is None else widen(bias))
    pairs = zip(x.split(chunk), target.split(chunk * weight.shape[1:-1].numel()), strict=True)
    return torch.cat([run(rows, *parameters, targets) for rows, targets in pairs])


def _sweep(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    rule: _Rule,
    chunk: int,
    needed: tuple[bool, ...] = (False, False, False),
    grad_loss: Tensor | None = None,
    backward: dispatch.Kernel | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """One pass over the chunks: each row's loss, and the `needed` float32 gradients of x, weight and bias."""
    dtype = accumulator(x)
    loss = x.new_empty(x.shape[0], dtype=dtype)
    shapes = (x.shape, weight.shape, weight.shape[:1])
    grads = [
        x.new_zeros(shape, dtype=dtype) if need else None for shape, need in zip(shapes, needed, strict=True)
    ]
    grad_x, grad_weight, grad_bias = grads
    row_weights = rule.row_weights(target).to(dtype)
    row_grads = row_weights if grad_loss is None else row_weights * grad_loss
    with without_autocast(x):
        for start in range(0, x.shape[0], chunk):
            part = slice(start, start + chunk)
            # An ignored row is zeroed, or a NaN in it would reach the weight's gradient.
            rows = x[part].masked_fill((target[part] == rule.ignore_index).unsqueeze(1), 0)
            logits = matmul(rows, weight, bias)
            loss[part], stats = _forward(logits, target[part], rule)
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
    return loss * row_weights, grads


class _LinearCrossEntropy(dispatch.Function):
    """Gives each row's loss, or for a reduction their sum. The sum's gradients are known up to one factor, so
    they are formed in the forward pass, from the same logits: three products instead of four."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        rule: _Rule,
        chunk: int,
        reduction: str,
        backward: dispatch.Kernel | None,
    ) -> Tensor:
        summed = reduction != "none"
        needed = ctx.needs_input_grad[:3] if summed else (False, False, False)
        loss, grads = _sweep(x, weight, bias, target, rule, chunk, needed, None, backward)
        ctx.save_for_backward(x, weight, bias, target, *grads)
        ctx.call = (rule, chunk, summed, backward)
        return loss.sum() if summed else loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, *grads = ctx.saved_tensors
        rule, chunk, summed, backward = ctx.call
        needed = ctx.needs_input_grad[:3]
        if not dispatch.kernel_can_differentiate(grad_loss):
            grads = dispatch.reference_gradients(
                lambda *inputs: [_composed(*inputs, target, rule, chunk, False)],  # type: ignore[call-arg]
                (x, weight, bias),
                needed,
                [grad_loss.expand(x.shape[0])],
            )
        elif summed:
            # Unless another backward pass may follow, the weight's gradient need not be held twice.
            scale = Tensor.mul if torch._C._autograd._get_current_graph_task_keep_graph() else Tensor.mul_
            grads = [grad if grad is None else scale(grad, grad_loss) for grad in grads]
        else:
            grads = _sweep(x, weight, bias, target, rule, chunk, needed, grad_loss, backward)[1]
        return *(grad if grad is None else grad.to(x.dtype) for grad in grads), None, None, None, None, None
