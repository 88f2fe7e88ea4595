"""Decides how a call can reach a kernel, and sends to the reference what only torch can do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fastlm import backends
from fastlm.reference.precision import autocasting

Kernel = Callable[..., Any]

# How a call runs: straight on a kernel, inside an autograd Function, as a registered operator, or in the
# reference.
DIRECT, AUTOGRAD, TRACED, REFERENCE = range(4)

_Parameter = torch.nn.Parameter
PLAIN_TENSORS = (Tensor, _Parameter, FakeTensor, FunctionalTensor)  # the last two stand in while tracing
_func_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing
_is_batched = torch._C._functorch.is_legacy_batchedtensor
_grad_is_enabled = torch.is_grad_enabled
any_autocast = torch._C._is_any_autocast_enabled


def route(*arguments: object) -> int:
    """How a call on these arguments must run; those that are not tensors are skipped.

    A kernel reads and writes raw memory. torch.compile, torch.export and dispatch modes see it as an
    operator; torch.func, forward-mode AD, torch.jit and tensor subclasses cannot, and get the reference.
    """
    if _func_is_active() or forward_ad._current_level >= 0:
        return REFERENCE
    if is_dynamo_compiling() or _dispatch_modes():
        return _route_traced(arguments)
    if _jit_is_tracing():
        return REFERENCE
    way = DIRECT
    for argument in arguments:
        if type(argument) is Tensor or type(argument) is _Parameter:
            if argument.requires_grad and _grad_is_enabled():
                way = AUTOGRAD
        elif argument is not None and type(argument) is not float and isinstance(argument, Tensor):
            return REFERENCE
    return way


def _route_traced(arguments: Sequence[object]) -> int:
    """Without a kernel for the first tensor, the reference at least lets the compiler fuse."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if not tensors or any(type(tensor) not in PLAIN_TENSORS for tensor in tensors):
        return REFERENCE
    if tensors[0].dtype not in backends.KERNEL_DTYPES or not backends.serves(tensors[0].device.type):
        return REFERENCE
    if not is_dynamo_compiling():
        # The counter knows the cost of torch's own operators alone.
        counting = any("FlopCounter" in type(mode).__name__ for mode in _get_current_dispatch_mode_stack())
        if counting or backends.forced() == "reference":
            return REFERENCE
    return TRACED


def is_small(count: int, limit: int) -> bool:
    """Whether to leave a call to torch for its size. Never for a symbolic size or a forced back end."""
    return not is_dynamo_compiling() and type(count) is int and count < limit and not backends.forced()


def need_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def backward_route(*arguments: object) -> int:
    """`route` in a backward pass. One that is recorded (create_graph) or batched gets the reference."""
    if _grad_is_enabled():
        return REFERENCE
    way = route(*arguments)
    if way == DIRECT:
        for argument in arguments:
            if type(argument) is Tensor and _is_batched(argument):
                return REFERENCE
    return way


class Function(torch.autograd.Function):
    """Its last argument is the backward kernel, or None if both passes are to be registered operators."""

    run: Callable[..., Any]  # `apply`, less its microseconds of Python that only serve torch.func

    def __init_subclass__(cls) -> None:
        cls.run = super(torch.autograd.Function, cls).apply  # type: ignore[misc]


def backward_kernel(name: str, way: int, tensor: Tensor) -> Kernel | None:
    """For AUTOGRAD or REFERENCE: the Function's backward kernel, or None if it takes the reference."""
    if way == AUTOGRAD:
        return backends.find(name, tensor)
    leave_kernels(name.removesuffix("_backward"), "it is transformed or given a tensor subclass")
    return None


def leave_kernels(name: str, reason: str) -> None:
    """Raises under a forced back end, except while compiling, which cannot look at one."""
    if not is_dynamo_compiling():
        backends.refuse_if_forced(name, reason)


def require_kernel_statistics(name: str) -> None:
    """A traced backward pass cannot be told that the reference ran forward, and left it no statistics."""
    if backends.forced() == "reference":
        raise RuntimeError(f"the reference back end cannot train {name} in a compiled or exported graph")


def can_read(tensor: Tensor) -> bool:
    """Whether looking at the values costs no wait for a device and breaks no trace."""
    return tensor.is_cpu and route(tensor) < TRACED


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
    needed = [need and alias.requires_grad for alias, need in zip(aliases, needed, strict=False)]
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
            [alias for alias, need in zip(aliases, needed, strict=True) if need],
            [grad for _, grad in used],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needed]


def autocast(*tensors: Any) -> list[Any]:
    """Casts the operands of a product as torch's autocast does. Anything else passes through."""
    return [
        tensor.to(torch.get_autocast_dtype(tensor.device.type))
        if isinstance(tensor, Tensor) and tensor.dtype in backends.KERNEL_DTYPES and autocasting(tensor)
        else tensor
        for tensor in tensors
    ]
