"""The modules of transformers' models: attention, GPT-2's transposed linear layer, and the model itself."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.pytorch_utils import Conv1D

from fastlm.nn import functional
from fastlm.nn.modules import weight_and_bias
from fastlm.nn.products import torch_is_faster
from fastlm.patching.report import Verdict
from fastlm.transformers import attention, eager, losses, sampling

# What the forward of a module that computes attention by itself mentions.
_EXPLICIT = {"matmul", "bmm", "einsum", "softmax", "scaled_dot_product_attention", "_attn"}


class TransposedLinear(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self)
        if not functional.is_ordinary(x, weight, bias) or not x.is_cpu or torch_is_faster(x, weight, self.nf):
            return super().forward(x)
        return functional.linear(x, weight.T, bias)


class _ConfigView:
    """A config as one attention module sees it. The config itself may be shared with other models."""

    _config: Any

    def __init__(self, config: Any, implementation: str) -> None:
        self.__dict__["_config"] = config
        self.__dict__["_attn_implementation"] = implementation

    def __getattr__(self, name: str) -> Any:
        if name == "_config":  # while a copy is being made
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


class _Attention(nn.Module):
    """Uses fastlm's function for as long as the model asks for the one that it replaces."""

    _implementations: tuple[str, str]

    @property
    def config(self) -> Any:
        config = self.__dict__["config"]
        theirs, ours = self._implementations
        return _ConfigView(config, ours) if config._attn_implementation == theirs else config

    @config.setter
    def config(self, config: Any) -> None:
        self.__dict__["config"] = config._config if isinstance(config, _ConfigView) else config


class AttentionAfterSdpa(_Attention):
    _implementations = ("sdpa", attention.AFTER_SDPA)


class AttentionAfterEager(_Attention):
    _implementations = ("eager", attention.AFTER_EAGER)


class Model(nn.Module):
    @property
    def loss_function(self) -> Any:
        # torch.compile cannot follow super() to a property.
        own = LOSS_MAPPING.get(getattr(self, "loss_type", None) or "", LOSS_MAPPING["ForCausalLM"])
        function = getattr(self, "_loss_function", own)
        return losses.FUSED.get(function, function) if inspect.isfunction(function) else function

    @loss_function.setter
    def loss_function(self, function: Any) -> None:
        self._loss_function = function

    def _get_logits_processor(self, *arguments: Any, **keywords: Any) -> Any:
        processors = super()._get_logits_processor(*arguments, **keywords)  # type: ignore[misc]
        return type(processors)(map(sampling.fused, processors))


class Judge:
    def __init__(self, model: nn.Module) -> None:
        # Outer models come first, so each module ends up with the innermost one around it.
        self._owners = {
            module: owner
            for owner in model.modules()
            if isinstance(owner, PreTrainedModel)
            for module in owner.modules()
        }

    def __call__(self, module: nn.Module) -> Verdict | None:
        if isinstance(module, PreTrainedModel):
            return _judge_model(module)
        if isinstance(module, Conv1D):
            if type(module).forward is not Conv1D.forward:
                return Verdict(None, "it overrides the forward of Conv1D")
            return Verdict(TransposedLinear, "fastlm.linear")
        if "ALL_ATTENTION_FUNCTIONS" in _names_in(module):
            return self._judge_attention(module)
        if module in self._owners and "Attention" in type(module).__name__ and _EXPLICIT & _names_in(module):
            return Verdict(None, "it does not use transformers' attention interface")
        return None

    def _judge_attention(self, module: nn.Module) -> Verdict:
        implementation = getattr(vars(module).get("config"), "_attn_implementation", None)
        if implementation == attention.IMPLEMENTATION:
            return Verdict(None, "it is fastlm's already")
        if implementation not in ("sdpa", "eager"):
            return Verdict(None, f"its attn_implementation is {implementation!r}")
        if implementation in eager.code_of(module).co_consts:
            return Verdict(None, "its own code depends on the attn_implementation")
        keywords = eager.keywords_passed(eager.code_of(module))
        if implementation == "sdpa":
            if AttentionInterface()["sdpa"] is not sdpa_attention_forward:
                return Verdict(None, "another function is registered as sdpa")
            if keywords and (unread := keywords & {"s_aux", *attention.UNSUPPORTED}):
                return Verdict(None, f"it passes {min(unread)}, which sdpa does not read")
            return Verdict(AttentionAfterSdpa, "fastlm.attention")
        if getattr(self._owners.get(module), "_supports_sdpa", True):
            return Verdict(None, "eager attention was chosen, and it alone returns the weights")
        if not eager.agrees_with_eager(module, attention.attention_after_eager):
            return Verdict(None, "its eager attention computes something that fastlm does not")
        return Verdict(AttentionAfterEager, "fastlm.attention")


def _judge_model(model: PreTrainedModel) -> Verdict | None:
    if type(model).loss_function is not PreTrainedModel.loss_function:
        return Verdict(None, "it overrides loss_function")
    parts = ["cross-entropy in its loss"] if "loss_function" in _names_in(model) else []
    parts += ["top-p in generate"] if isinstance(model, GenerationMixin) else []
    if parts:
        return Verdict(Model, ", ".join(parts))
    return Verdict(None, "it builds its own loss") if "CrossEntropyLoss" in _names_in(model) else None


def _names_in(module: nn.Module) -> set[str]:
    """The globals and attributes that its forward mentions."""
    return set(getattr(eager.code_of(module), "co_names", ()))
