"""The modules that are one function. Constructors, parameters and state dicts are torch's."""

from typing import Any

from torch import Tensor, nn

from fastlm.nn import functional
from fastlm.ops import checks


def _keep_called(module: nn.Module, inputs: Any) -> None:
    """In eval mode, torch's TransformerEncoderLayer skips its submodules' code unless one has a hook."""


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Faster than a module's own lookup, by as much as fastlm's checks cost a small call."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return module.weight, module.bias  # pruned or parametrized


class NeverSkipped(nn.Module):
    """For the modules that users put into torch's TransformerEncoderLayer."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.register_forward_pre_hook(_keep_called)


class LayerNorm(NeverSkipped, nn.LayerNorm):
    """torch.nn.LayerNorm, on `fastlm.layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, *weight_and_bias(self), self.eps)


class RMSNorm(NeverSkipped, nn.RMSNorm):
    """torch.nn.RMSNorm, on `fastlm.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class _Tempered(nn.Module):
    temperature = 1.0

    def __init__(self, dim: int | None = None, *, temperature: float = 1.0) -> None:
        super().__init__(dim)
        self.temperature = checks.number("temperature", temperature, checks.POSITIVE)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.temperature == 1 else f", temperature={self.temperature}")


class Softmax(_Tempered, nn.Softmax):
    """torch.nn.Softmax of input / temperature."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.tempered_softmax(input, self.dim, None, self.temperature, False)


class LogSoftmax(_Tempered, nn.LogSoftmax):
    """torch.nn.LogSoftmax of input / temperature."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.tempered_softmax(input, self.dim, None, self.temperature, True)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss, on `fastlm.cross_entropy`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class Linear(nn.Linear):
    """torch.nn.Linear, on `fastlm.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, *weight_and_bias(self))


class GELU(nn.GELU):
    """torch.nn.GELU."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, approximate=self.approximate)


class SiLU(nn.SiLU):
    """torch.nn.SiLU."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input, self.inplace)
