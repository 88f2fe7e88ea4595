"""What can be learnt about a model's own attention, from its code and from trial calls."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from fastlm.nn.probing import probing, same_function, with_random_parameters

# The keywords that a model may pass to its eager attention, if fastlm is to take that one's place.
_KNOWN_KEYWORDS = {"dropout", "scaling", "sliding_window", "is_causal", "softcap", "s_aux", "position_bias"}


@torch.compiler.assume_constant_result
def suits_sdpa(config_class: type) -> bool:
    """Whether the models of this config go through the attention interface, with masks as SDPA takes them."""
    if config_class not in _suits_sdpa:
        models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
        _suits_sdpa[config_class] = bool(models) and all(
            model._supports_sdpa and model._can_set_attn_implementation() for model in models
        )
    return _suits_sdpa[config_class]


_suits_sdpa: dict[type, bool] = {}


def _subclasses(kind: Any) -> list[Any]:
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


def own_function(module: nn.Module) -> Callable[..., Any] | None:
    """The explicit attention that the module's file defines."""
    return getattr(inspect.unwrap(type(module).forward), "__globals__", {}).get("eager_attention_forward")


def code_of(module: nn.Module) -> Any:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


@functools.cache
def keywords_passed(forward: CodeType) -> set[str] | None:
    """By name, to the attention function. None if the source does not show it."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, SyntaxError):
        return None
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "attention_interface"
    ]
    return {keyword.arg for call in calls for keyword in call.keywords if keyword.arg} if calls else None


def agrees_with_eager(module: nn.Module, ours: Callable[..., Any]) -> bool:
    keywords = keywords_passed(code_of(module))
    if keywords is None or not keywords <= _KNOWN_KEYWORDS:
        return False
    try:
        with probing():
            twin = with_random_parameters(module)
            twin.training = False
            sinks = twin.sinks if "s_aux" in keywords else None
            group = getattr(module, "num_key_value_groups", 1)
            heads = 2 * group if sinks is None else len(sinks)
            q, k, v = (
                torch.randn(2, count, 5, 16, requires_grad=True) for count in (heads, *[heads // group] * 2)
            )
            offered = {
                "scaling": 0.7,
                "softcap": 2.0,
                "s_aux": sinks,
                "position_bias": torch.randn(1, heads, 5, 5),
                "sliding_window": 2,
            }
            passed = {name: offered[name] for name in keywords & set(offered)}
            functions: Any = (own_function(module), ours)
            for mask in (None, torch.randn(2, 1, 5, 5)):
                theirs, ours = (
                    run(twin, q, k, v, mask, output_attentions=False, **passed)[0] for run in functions
                )
                if not same_function(theirs, ours, [q, k, v]):
                    return False
    except (
        Exception
    ):  # the function is anyone's code, and whatever it raises means that it takes other inputs
        return False
    return True
