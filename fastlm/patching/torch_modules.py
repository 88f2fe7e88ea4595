"""torch.nn's own modules, which have a twin in fastlm.nn."""

import torch

import fastlm.nn
from fastlm.nn.modules import weight_and_bias
from fastlm.ops import dispatch
from fastlm.patching.report import Verdict

# Below this, the Python around the kernel and its gradient costs a whole model more than the kernel saves.
_FEW_ELEMENTS = 1 << 16


class LayerNorm(fastlm.nn.LayerNorm):
    """A small call stays what it was before the patch."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if type(input) is torch.Tensor and dispatch.is_small(input.numel(), _FEW_ELEMENTS):
            weight, bias = weight_and_bias(self)
            return torch.nn.functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return super().forward(input)


# The decoder layer is absent because it only calls its parts.
TWINS: dict[type, type] = {
    getattr(torch.nn, name): getattr(fastlm.nn, name)
    for name in fastlm.nn.__all__
    if name not in ("functional", "TransformerDecoderLayer")
}


def judge(module: torch.nn.Module) -> Verdict | None:
    for theirs, ours in TWINS.items():
        if isinstance(module, ours):
            return Verdict(None, "it is fastlm's already")
        if isinstance(module, theirs):
            if type(module).forward is not theirs.forward:  # type: ignore[attr-defined]
                return Verdict(None, f"it overrides the forward of torch.nn.{theirs.__name__}")
            # The twin must not hide, or be steered by, anything that a subclass or a user added.
            added = set(dir(ours)) - set(dir(theirs))
            if clashes := sorted(name for name in added if hasattr(module, name)):
                return Verdict(None, f"it has a {clashes[0]} of its own")
            return Verdict(LayerNorm if theirs is torch.nn.LayerNorm else ours, f"fastlm.nn.{ours.__name__}")
    return None
