"""The activations, alone and as a gate."""

from torch import Tensor
from torch.nn import functional

from fastlm.options import ACTIVATIONS
from fastlm.reference.precision import widen


def activate(x: Tensor, activation: int) -> Tensor:
    name = ACTIVATIONS[activation]
    if name == "silu":
        return functional.silu(x)
    if name == "relu":
        return functional.relu(x)
    if name == "identity":
        return x
    return functional.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")


def gated_activation(gate: Tensor, up: Tensor | None, activation: int) -> Tensor:
    activated = activate(widen(gate), activation)
    return (activated if up is None else activated * widen(up)).to(gate.dtype)
