"""The activations, alone and as the gate of SwiGLU and its relatives."""

from typing import Any

from torch import Tensor

from fastlm.backends import candidates, launch
from fastlm.ops import checks, dispatch, library
from fastlm.ops.layout import empty_rows, stacks
from fastlm.options import ACTIVATIONS
from fastlm.reference import gated_activation as reference

# torch is at least as fast on these, and on fewer elements than this.
_TRIVIAL = (ACTIVATIONS.index("identity"), ACTIVATIONS.index("relu"))
_FEW_ELEMENTS = 1 << 15


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """activation(gate) * up, rounded once. `gate`, `up` and the result are [..., width] in one dtype.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "identity".

    Example:
        hidden = fastlm.gated_activation(*torch.randn(8, 2 * 1536).chunk(2, -1))
    """
    checks.check_rows("gate", gate)
    checks.check_tensor("up", up, gate.shape, (gate.dtype,), gate.device)
    return _activate(gate, up, checks.activation_number(activation), dispatch.route(gate, up))


def activate(x: Tensor, activation: int) -> Tensor:
    """The activation alone. Only the CPU has a kernel for it: elsewhere torch's is bound by memory too."""
    if x.is_cpu and activation not in _TRIVIAL and not dispatch.is_small(x.numel(), _FEW_ELEMENTS):
        way = dispatch.route(x)
        if way < dispatch.TRACED and "cpu" in candidates(x):
            return _activate(x, None, activation, way)
    return reference.activate(x, activation)


def _activate(gate: Tensor, up: Tensor | None, activation: int, way: int) -> Tensor:
    if gate.numel():
        if way == dispatch.DIRECT:
            return _forward(gate, up, activation)
        if way == dispatch.TRACED:
            return _registered(gate, up, activation)
        if backward := dispatch.backward_kernel("gated_activation_backward", way, gate):
            return _GatedActivation.run(gate, up, activation, backward)
    return reference.gated_activation(gate, up, activation)


def _blank(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    return empty_rows(gate)


def _forward(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    out = empty_rows(gate)
    if launch("gated_activation", *stacks(gate, up, out), activation):
        return out
    return reference.gated_activation(gate, up, activation).contiguous()


def _blank_gradients(
    gate: Tensor, up: Tensor | None, grad_out: Tensor, activation: int
) -> tuple[Tensor, Tensor | None]:
    return empty_rows(gate), None if up is None else empty_rows(up)


def _fill_gradients(kernel: dispatch.Kernel, grads: Any, *call: Any) -> None:
    gate, up, grad_out, activation = call
    kernel(*stacks(gate, up, grad_out, *grads), activation)


def _reference_gradients(*call: Any) -> list[Tensor | None]:
    gate, up, grad_out, activation = call
    return dispatch.reference_gradients(
        lambda gate, up: [reference.gated_activation(gate, up, activation)],
        (gate, up),
        (True, up is not None),
        [grad_out],
    )


class _GatedActivation(dispatch.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor | None, activation: int, backward: dispatch.Kernel | None
    ) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.call = (activation, backward)
        return (_forward if backward else _registered)(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        activation, kernel = ctx.call
        return *_backward(kernel, *ctx.saved_tensors, grad_out, activation), None, None


_registered = library.define(
    "gated_activation", _blank, _forward, lambda *call: _GatedActivation.run(*call, None)
)
_backward = library.define_backward(
    "gated_activation_backward", _blank_gradients, _fill_gradients, _reference_gradients
)
