"""`patch` and `unpatch`: fastlm's kernels inside other people's models."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastlm.patching import classes, lookalikes, torch_modules
from fastlm.patching.report import Report, Verdict

__all__ = ["Report", "patch", "unpatch"]

# Gives a verdict on the modules of one kind, and None for all others.
Rule = Callable[[nn.Module], Verdict | None]


def patch(model: nn.Module) -> Report:
    """Makes this model, and no other, run on fastlm's kernels. Returns what was replaced, and what was left.

    Only the classes of its modules change, each to a subclass. Parameters, hooks, ties and the state dict
    stay, and the model can be trained, copied, pickled, moved and saved as before.

    Example:
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
        report = fastlm.patch(model)
    """
    _check(model)
    rules: list[Rule] = [torch_modules.judge, lookalikes.Judge()]
    if "transformers.modeling_utils" in sys.modules:
        from fastlm.patching import transformers_modules

        rules.insert(0, transformers_modules.Judge(model))
    report = Report()
    changes = []
    for name, module in model.named_modules():
        verdict = _judge(module, rules)
        if verdict is not None:
            report.add(name, module, verdict)
            if verdict.replacement and not isinstance(module, classes.Patched):
                original: type = type(module)
                changes.append((module, classes.patched(verdict.replacement, original)))
    for module, kind in changes:
        module.__class__ = kind
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`.

    Example:
        model = torch.nn.LayerNorm(64)
        fastlm.patch(model)
        fastlm.unpatch(model)
    """
    _check(model)
    for module in model.modules():
        if isinstance(module, classes.Patched):
            ours = type(module).forward
            module.__class__ = classes.unpatched(type(module))
            # Wrappers such as accelerate's keep the forward that they found, as an attribute.
            for name, value in vars(module).items():
                if inspect.ismethod(value) and value.__func__ is ours and value.__self__ is module:
                    vars(module)[name] = types.MethodType(type(module).forward, module)


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def _has_forward(kind: Any) -> bool:
    return kind.forward is not nn.Module.forward


def _judge(module: nn.Module, rules: list[Rule]) -> Verdict | None:
    if isinstance(module, classes.Patched):
        return Verdict(module.fastlm_classes[0], "already patched")
    for rule in rules:
        if verdict := rule(module):
            if verdict.replacement and "forward" in vars(module) and _has_forward(verdict.replacement):
                return Verdict(None, "its forward was replaced on the instance; patch before doing that")
            if verdict.replacement and parametrize.is_parametrized(module):
                return Verdict(None, "it is parametrized, and torch needs its class as it is; patch first")
            return verdict
    return None
