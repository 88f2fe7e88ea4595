"""Cross-entropy of logits."""

import warnings
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fastlm import backends
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import contiguous, empty_rows, flat, unit_stride
from fastlm.reference import cross_entropy as reference
from fastlm.reference.precision import accumulator, widen

_TARGET_DTYPES = (torch.int64, torch.int32, torch.uint8, *checks.FLOATING)
_REDUCTIONS = ("none", "mean", "sum")  # in the order of torch's numbers for them
_torch_loss: Any = torch._C._nn.cross_entropy_loss
# On fewer, the Python around the kernel and its reduction costs more than they save.
_FEW_LOGITS = 1 << 16
_FEW_IN_HALF = 1 << 13  # which torch has to widen first
_FEW_CLASSES = 1 << 10
_FEW_IDS = 32


class Rule(NamedTuple):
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
    target, shape, counted = checked_target(target, input.shape, ignore_index, input.device)
    rule = checked_rule(
        input, input.shape[min(1, input.ndim - 1)], weight, ignore_index, reduction, label_smoothing
    )
    loss = reduced_loss(classes_last(input), target, counted, rule, reduction)
    return loss if reduction != "none" or len(shape) == 1 else loss.reshape(shape)


def reduced_loss(logits: Tensor, target: Tensor, counted: int | None, rule: Rule, reduction: str) -> Tensor:
    """For checked logits [rows,C]."""
    # Losses that stay apart must have the bits that they would have in a large batch.
    if counted and rule.weight is None and reduction != "none" and _suits_torch(logits, counted):
        return _torch_loss(
            widen(logits), target, None, _REDUCTIONS.index(reduction), rule.ignore_index, rule.smoothing
        )
    loss = losses_of(logits, target, rule)
    return loss if reduction == "none" else finish(loss.sum(), target, counted, rule, reduction)


def _suits_torch(logits: Tensor, counted: int) -> bool:
    """Whether torch's kernel would start faster, and keep our rules.

    It lets a NaN in an ignored row into the gradient, and its running sums lose digits over a wide row.
    """
    rows, classes = logits.shape
    limit = _FEW_IN_HALF if logits.dtype in checks.HALF else _FEW_LOGITS
    if not dispatch.is_small(rows * classes, limit) or classes > _FEW_CLASSES:
        return False
    way = dispatch.route(logits)
    return way == dispatch.DIRECT or (way == dispatch.AUTOGRAD and counted == rows)


def losses_of(logits: Tensor, target: Tensor, rule: Rule) -> Tensor:
    """Each row's loss, for checked logits [rows,C]."""
    way = dispatch.route(logits, target, rule.weight)
    if not logits.numel():
        return rule.losses(logits, target)
    if not rule.suits_kernel(target):
        dispatch.leave_kernels("cross_entropy", "it has probabilities, or class weights smoothed or trained")
        return rule.losses(logits, target)
    if way == dispatch.DIRECT:
        loss = row_losses(logits, target, rule)[0]
    elif way == dispatch.TRACED:
        loss = _registered(logits, target, rule._replace(weight=None))[0]
    elif backward := dispatch.backward_kernel("cross_entropy_backward", way, logits):
        loss = _CrossEntropy.run(logits, target, rule, backward)[0]
    else:
        return rule.losses(logits, target)
    return loss if rule.weight is None else loss * rule.row_weights(target)


def classes_last(tensor: Tensor) -> Tensor:
    """[C], [N,C] or [N,C,...] as [rows,C]."""
    return tensor if tensor.ndim == 2 else flat(tensor.movedim(1, -1) if tensor.ndim > 2 else tensor)


def checked_target(
    target: Tensor, logits_shape: tuple[int, ...], ignore_index: int, device: torch.device
) -> tuple[Tensor, tuple[int, ...], int | None]:
    """The target as int64 [rows] or probabilities [rows,C]; the shape of the unreduced loss; and how many ids
    are not ignored, where looking is free."""
    checks.check_kind("target", target, _TARGET_DTYPES, device)
    checks.integer("ignore_index", ignore_index, -(1 << 63), (1 << 63) - 1)
    axis = min(1, len(logits_shape) - 1)
    classes = logits_shape[axis]
    shape = (logits_shape[0], *tuple(logits_shape)[2:]) if axis else ()
    if not classes:
        raise ValueError(f"the logits have shape {list(logits_shape)}; expected at least one class")
    if target.is_floating_point():
        if target.shape != logits_shape:
            raise checks.shape_error(
                "target", target, f"probabilities {list(logits_shape)} or integer class ids"
            )
        if ignore_index >= 0:
            raise ValueError(f"ignore_index is {ignore_index}; expected none when target holds probabilities")
        return classes_last(target), shape, None
    if target.shape != shape:
        raise checks.shape_error("target", target, shape)
    target = contiguous(
        target if target.ndim == 1 and target.dtype is torch.int64 else target.flatten().long()
    )
    return target, shape, _counted_ids(target, classes, ignore_index) if dispatch.can_read(target) else None


def _counted_ids(target: Tensor, classes: int, ignore_index: int) -> int:
    """Checks them too. NumPy starts ten times faster than torch, and a list faster still."""
    if target.shape[0] <= _FEW_IDS:
        listed = target.tolist()
        if listed and min(listed) >= 0 and max(listed) < classes:
            return len(listed) - listed.count(ignore_index)
    ids = target.numpy()
    counted = ids != ignore_index
    unknown = counted & (ids.view(numpy.uint64) >= classes)
    if numpy.count_nonzero(unknown):
        expected = f"a class in [0, {classes - 1}] or ignore_index, {ignore_index}"
        raise ValueError(f"target holds {ids[unknown][0]}; expected {expected}")
    return int(numpy.count_nonzero(counted))


def checked_rule(
    input: Tensor, classes: int, weight: Tensor | None, ignore_index: int, reduction: str, smoothing: float
) -> Rule:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    if weight is not None:
        checks.check_tensor("weight", weight, (classes,), checks.FLOATING, input.device)
        weight = weight.to(accumulator(input))
    return Rule(weight, int(ignore_index), checks.number("label_smoothing", smoothing, checks.FRACTION))


def finish(total: Tensor, target: Tensor, counted: int | None, rule: Rule, reduction: str) -> Tensor:
    if reduction == "sum":
        return total
    if target.is_floating_point():
        return total / target.shape[0]
    if counted and rule.weight is None:
        return total if counted == 1 else total / counted
    count = rule.row_weights(target).sum()
    # With every row ignored the mean is NaN, as in torch, but the gradients have to stay zero.
    return torch.where(count == 0, torch.nan, total / count.masked_fill(count == 0, 1))


def _blank(logits: Tensor, target: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    loss = logits.new_empty(logits.shape[0], dtype=torch.float32)
    return loss, loss.new_empty(logits.shape[0], 2)


def row_losses(logits: Tensor, target: Tensor, rule: Rule) -> tuple[Tensor, Tensor | None]:
    """The losses without class weights and, if a kernel ran, its statistics."""
    loss, stats = _blank(logits, target, rule)
    settings = (rule.ignore_index, rule.smoothing)
    if backends.launch("cross_entropy", unit_stride(logits), target, loss, stats, *settings):
        return loss, stats
    return reference.cross_entropy(logits, target, *settings), None


def _forward_traced(logits: Tensor, target: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    dispatch.require_kernel_statistics("cross_entropy")
    loss, stats = row_losses(logits, target, rule)
    return loss, loss.new_zeros(logits.shape[0], 2) if stats is None else stats


def _blank_gradients(
    logits: Tensor, target: Tensor, stats: Tensor, grad_loss: Tensor, rule: Rule
) -> tuple[Tensor]:
    return (empty_rows(logits),)


def _fill_gradients(kernel: dispatch.Kernel, grads: tuple[Tensor], *call: Any) -> None:
    logits, target, stats, grad_loss, rule = call
    kernel(
        unit_stride(logits), target, stats, contiguous(grad_loss), *grads, rule.ignore_index, rule.smoothing
    )


def _reference_gradients(*call: Any) -> list[Tensor | None]:
    logits, target, _, grad_loss, rule = call
    return dispatch.reference_gradients(lambda x: [rule.losses(x, target)], [logits], [True], [grad_loss])


class _CrossEntropy(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, rule: Rule, backward: dispatch.Kernel | None
    ) -> tuple[Tensor, Tensor | None]:
        rule = rule if rule.weight is None else rule._replace(weight=None)
        loss, stats = (row_losses if backward else _registered)(logits, target, rule)
        ctx.save_for_backward(logits, target, stats)
        ctx.call = (rule, backward)
        if backward:
            return loss, None
        ctx.mark_non_differentiable(stats)
        return loss, stats

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        rule, kernel = ctx.call
        logits, target, stats = ctx.saved_tensors
        call = (logits, target, stats, grad_loss, rule)
        return *(_reference_gradients(*call) if stats is None else _backward(kernel, *call)), None, None, None


_registered = library.define(
    "cross_entropy", _blank, _forward_traced, lambda *call: _CrossEntropy.run(*call, None)
)
_backward = library.define_backward(
    "cross_entropy_backward", _blank_gradients, _fill_gradients, _reference_gradients
)
