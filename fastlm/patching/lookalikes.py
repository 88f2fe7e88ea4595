"""Norms and activations that a model defines for itself, recognised by what they compute."""

import copy
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from fastlm.backends import KERNEL_DTYPES
from fastlm.nn import functional
from fastlm.nn.probing import probing, same_function, with_random_parameters
from fastlm.ops.norm import layer_norm, rms_norm
from fastlm.patching.report import Verdict

_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class _Lookalike(nn.Module):
    """Serves the kind of call that it was checked on, and hands any other to the module's own forward."""

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        out = None if keywords or len(arguments) != 1 else self._fused(arguments[0])
        return super().forward(*arguments, **keywords) if out is None else out

    def _fused(self, x: Tensor) -> Tensor | None:
        raise NotImplementedError


class _Norm(_Lookalike):
    weight: Tensor

    def _fused(self, x: Tensor) -> Tensor | None:
        weight = self.weight
        # Models differ in the dtype that they return for a mix.
        if (
            not functional.is_ordinary(x, weight)
            or x.dtype is not weight.dtype
            or x.dtype not in KERNEL_DTYPES
        ):
            return None
        if not 2 <= x.ndim <= 4 or x.shape[-1:] != weight.shape or functional.is_widened(x):
            return None
        return self._normalise(x, weight, _eps(self))

    def _normalise(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        raise NotImplementedError


class RMSNorm(_Norm):
    def _normalise(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)


class OffsetRMSNorm(_Norm):
    def _normalise(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight.float() + 1, eps)


class LayerNorm(_Norm):
    def _normalise(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return layer_norm(x, weight, getattr(self, "bias", None), eps)


class GELU(_Lookalike):
    def _fused(self, x: Tensor) -> Tensor | None:
        return functional.gelu(x) if functional.is_ordinary(x) else None


class TanhGELU(_Lookalike):
    def _fused(self, x: Tensor) -> Tensor | None:
        return functional.gelu(x, approximate="tanh") if functional.is_ordinary(x) else None


class SiLU(_Lookalike):
    def _fused(self, x: Tensor) -> Tensor | None:
        return functional.silu(x) if functional.is_ordinary(x) else None


_NORMS = {RMSNorm: "rms_norm", OffsetRMSNorm: "rms_norm with 1 + weight", LayerNorm: "layer_norm"}
_ACTIVATIONS = {GELU: "gelu", TanhGELU: "gelu with tanh", SiLU: "silu"}


def _eps(module: nn.Module) -> float:
    """A layer norm that names none has torch's default, or fails the check."""
    for name in _EPS_NAMES:
        eps = getattr(module, name, None)
        if eps is not None:
            return eps
    return 1e-5


class Judge:
    """Checks once for each class and its settings."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[type, str], Verdict] = {}

    def __call__(self, module: nn.Module) -> Verdict | None:
        name = type(module).__name__
        if re.search("RMS|LayerNorm", name, re.IGNORECASE):
            candidates: dict[Any, str] = _NORMS
        elif re.search("GELU|SiLU|Swish", name, re.IGNORECASE):
            candidates = _ACTIVATIONS
        else:
            return None
        shapes = {name: value.shape for name, value in module.named_parameters()}
        if next(module.children(), None) is not None:
            return None
        if next(module.buffers(), None) is not None:
            return Verdict(None, "it has buffers")
        if len(inspect.signature(type(module).forward).parameters) != 2:
            return Verdict(None, "its forward takes more than one tensor")
        if candidates is _NORMS:
            expected = set(shapes) - {"bias"} == {"weight"} and all(
                len(shape) == 1 for shape in shapes.values()
            )
        else:
            expected = not shapes
        if not expected:
            return Verdict(None, "its parameters are not those of a plain norm or activation")
        settings = {key: value for key, value in vars(module).items() if key not in _MODULE_ATTRIBUTES}
        # These may be changed later, as by a schedule. Only the epsilon is read at each call.
        kinds = (float,) if candidates is _NORMS else (float, int)
        if dials := [
            name for name, value in settings.items() if type(value) in kinds and name not in _EPS_NAMES
        ]:
            return Verdict(None, f"it has a setting of its own, {dials[0]}")
        key = (type(module), repr((shapes, settings)))
        if key not in self._verdicts:
            found = (Verdict(kind, text) for kind, text in candidates.items() if _agrees(module, kind))
            self._verdicts[key] = next(found, Verdict(None, "it computes something that fastlm does not"))
        return self._verdicts[key]


def _agrees(module: nn.Module, candidate: type) -> bool:
    width = next((len(value) for value in module.parameters()), 96)
    try:
        with probing():
            half = with_random_parameters(module, torch.bfloat16)
            if half.forward(torch.randn(2, width, dtype=torch.bfloat16)).dtype != torch.bfloat16:
                return False
            theirs = with_random_parameters(module)
            ours = copy.copy(theirs)
            ours.__class__ = candidate
            # Small values show the epsilon, and large ones a clamp.
            for scale, shape in ((1e-3, (3,)), (1, (2, 3)), (3, (2, 3, 5)), (1e3, (2, 3))):
                for theirs.training in (False, True):
                    x = ((torch.randn(*shape, width) + 0.5) * scale).requires_grad_()
                    if not same_function(theirs.forward(x), ours._fused(x), [x, *theirs.parameters()]):
                        return False
    except Exception:  # the module is anyone's code, and whatever it raises means that it takes other inputs
        return False
    return True
