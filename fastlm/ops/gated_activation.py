"""The gate of SwiGLU and its relatives."""

from typing import Any

from torch import Tensor

from fastlm.backends import launch
from fastlm.ops import checks, dispatch
from fastlm.ops.layout import empty_rows, shaped_like, stack, stacks
from fastlm.reference import gated_activation as reference


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """activation(gate) * up, rounded once. `gate`, `up` and the result are [..., width] in one dtype.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "identity".

    Example:
        hidden = fastlm.gated_activation(*torch.randn(8, 2 * 1536).chunk(2, -1))
    """
    checks.check_rows("gate", gate)
    checks.check_tensor("up", up, gate.shape, (gate.dtype,), gate.device)
    number = checks.activation_number(activation)
    way = dispatch.route(gate, up)
    if gate.numel():
        if way == dispatch.DIRECT:
            return shaped_like(_forward(*stacks(gate, up), number), gate)
        if backward := dispatch.backward_kernel("gated_activation_backward", way, gate):
            return shaped_like(_GatedActivation.run(*stacks(gate, up), number, backward), gate)
    return reference.gated_activation(gate, up, number)


def _forward(gate: Tensor, up: Tensor, activation: int) -> Tensor:
    out = empty_rows(gate)
    if launch("gated_activation", gate, up, out, activation):
        return out
    return reference.gated_activation(gate, up, activation)


class _GatedActivation(dispatch.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: int, backward: dispatch.Kernel) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.call = (activation, backward)
        return _forward(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        activation, backward = ctx.call
        if dispatch.kernel_can_differentiate(grad_out):
            grads: list[Tensor | None] = [empty_rows(gate), empty_rows(up)]
            backward(gate, up, stack(grad_out), *grads, activation)
        else:
            grads = dispatch.reference_gradients(
                lambda gate, up: [reference.gated_activation(gate, up, activation)],
                (gate, up),
                ctx.needs_input_grad,
                [grad_out],
            )
        return *grads, None, None
