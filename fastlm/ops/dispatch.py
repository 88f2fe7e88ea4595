"""Decides whether a call can go to a kernel, and sends to the reference what only torch can do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastlm import backends
from fastlm.reference.precision import autocasting

Kernel = Callable[..., Any]

# How a call runs: straight on a kernel, inside an autograd Function, or in the reference.
DIRECT, AUTOGRAD, REFERENCE = range(3)

_Parameter = torch.nn.Parameter
_func_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing
_grad_is_enabled = torch.is_grad_enabled
any_autocast = torch._C._is_any_autocast_enabled


def route(*arguments: object) -> int:
    """How a call on these arguments must run; those that are not tensors are skipped.

    A kernel reads and writes raw memory, unseen by torch.compile, torch.func, forward-mode AD, the tracers
    and tensor subclasses, so all of those get the reference.
    """
    if (
        is_dynamo_compiling()
        or _func_is_active()
        or _dispatch_modes()
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
    ):
        return REFERENCE
    way = DIRECT
    for argument in arguments:
        if type(argument) is Tensor or type(argument) is _Parameter:
            if argument.requires_grad and _grad_is_enabled():
                way = AUTOGRAD
        elif argument is not None and type(argument) is not float and isinstance(argument, Tensor):
            return REFERENCE
    return way


class Function(torch.autograd.Function):
    """For calls that `route` has sent to AUTOGRAD."""

    run: Callable[..., Any]  # `apply`, less its microseconds of Python that only serve torch.func

    def __init_subclass__(cls) -> None:
        cls.run = super(torch.autograd.Function, cls).apply  # type: ignore[misc]


def backward_kernel(name: str, way: int, tensor: Tensor) -> Kernel | None:
    """For a call that is not DIRECT: its Function's backward kernel, or None if it takes the reference."""
    if way == AUTOGRAD:
        return backends.find(name, tensor)
    leave_kernels(name.removesuffix("_backward"), "it is traced, transformed or given a tensor subclass")
    return None


def leave_kernels(name: str, reason: str) -> None:
    """Raises under a forced back end, except while compiling, which cannot look at one."""
    if not is_dynamo_compiling():
        backends.refuse_if_forced(name, reason)


def can_read(tensor: Tensor) -> bool:
    """Whether looking at the values costs no wait for a device and breaks no trace."""
    return tensor.is_cpu and route(tensor) != REFERENCE


def kernel_can_differentiate(*grads: Tensor | None) -> bool:
    """In a backward pass: False if it is itself recorded (create_graph), batched or traced."""
    if _grad_is_enabled() or route(*grads) == REFERENCE:
        return False
    return not any(grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad) for grad in grads)


def reference_gradients(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Runs `function(*inputs)` again and differentiates it, keeping the graph if the caller's pass does."""
    create_graph = _grad_is_enabled()
    with torch.enable_grad():
        # Each input gets a node of its own, or one tensor passed twice would get both gradients twice.
        aliases: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = function(*aliases)
    used = [
        (output, grad)
        for output, grad in zip(outputs, grads, strict=True)
        if output is not None and output.requires_grad and grad is not None
    ]
    if not used:
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            [output for output, _ in used],
            [alias for alias, need in zip(aliases, needed, strict=False) if need],
            [grad for _, grad in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needed[: len(inputs)]]


def autocast(*tensors: Any) -> list[Any]:
    """Casts the operands of a product as torch's autocast does. Anything else passes through."""
    return [
        tensor.to(torch.get_autocast_dtype(tensor.device.type))
        if isinstance(tensor, Tensor) and tensor.dtype in backends.KERNEL_DTYPES and autocasting(tensor)
        else tensor
        for tensor in tensors
    ]
