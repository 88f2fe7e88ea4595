"""The functions behind transformers' attention interface.

The masks are those that transformers itself builds, so windows, packed documents and each kind of cache
keep their meaning. The kernels skip the tiles that a mask hides.
"""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from fastlm.nn.functional import attend, is_ordinary
from fastlm.ops import dispatch
from fastlm.ops.attention import varlen_attention
from fastlm.transformers import eager

IMPLEMENTATION = "fastlm"
# For `patch`, in the place of "sdpa" and "eager". transformers gives a name with "sdpa" in it a meaning.
AFTER_SDPA = "fastlm_after_default"
AFTER_EAGER = "fastlm_after_eager"

# What some models pass to change the result, and no kernel here computes.
UNSUPPORTED = ("sinks", "block_indices")
# In multiply-adds: below these, the Python around the kernel costs a whole model more than the kernel saves.
# In half precision SDPA is slow to start, and wins only where there is a backward pass too.
_FEW_IN_FLOAT32 = 1 << 18
_FEW_IN_HALF = 1 << 14


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From query [B,H,Lq,D], key and value, the output [B,Lq,H,Dv] and no weights."""
    for name in UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}, which fastlm lacks; use attn_implementation='eager'"
            )
    if others.get("output_attentions"):
        warnings.warn("fastlm forms no attention weights; use attn_implementation='eager'", stacklevel=2)
    if not is_ordinary(query, key, value, attention_mask) and softcap is None and s_aux is None:
        keywords: Any = {"is_causal": is_causal, "position_bias": position_bias}
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **keywords)
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    causal = False
    # A mask says everything. Without one, a single query sees the whole cache.
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        causal = bool(causal and query.shape[2] > 1)
        if sliding_window is not None and sliding_window < key.shape[2]:
            options["window"] = (sliding_window - 1, sliding_window - 1)
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and query.shape[0] == 1:
        if attention_mask is None and position_bias is None and query.shape[2] == key.shape[2]:
            q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
            longest: Any = {f"max_seqlen_{side}": _as_int(others.get(f"max_length_{side}")) for side in "qk"}
            query_starts, key_starts = cu_seq_lens_q.to(q.device), cu_seq_lens_k.to(q.device)
            out = varlen_attention(q, k, v, query_starts, key_starts, causal=causal, **longest, **options)
            return out[None], None
        attention_mask = _within_documents(attention_mask, query, key, cu_seq_lens_q, cu_seq_lens_k)
    elif cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        raise ValueError(
            f"cu_seq_lens came with a batch of {query.shape[0]}; expected both, and one packed row"
        )
    if position_bias is not None and position_bias.dtype != query.dtype:
        position_bias = position_bias.float()
    out = attend(query, key, value, attention_mask, causal, bias=position_bias, **options)
    return out.transpose(1, 2).contiguous(), None


def _as_int(length: Tensor | int | None) -> int | None:
    return None if length is None else int(length)


def _within_documents(
    mask: Tensor | None, query: Tensor, key: Tensor, query_starts: Tensor, key_starts: Tensor
) -> Tensor:
    def documents(heads: Tensor, starts: Tensor) -> Tensor:
        return torch.bucketize(
            torch.arange(heads.shape[2], device=heads.device), starts.to(heads.device), right=True
        )

    same = (documents(query, query_starts).unsqueeze(1) == documents(key, key_starts))[None, None]
    if mask is None:
        return same
    return mask.masked_fill(~same, -torch.inf if mask.is_floating_point() else False)


def attention_after_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Tensor, None]:
    """A small call stays what it was before the patch."""
    limit = _FEW_IN_FLOAT32 if query.dtype is torch.float32 else _FEW_IN_HALF * query.requires_grad
    is_small = dispatch.is_small(query.numel() * key.shape[2], limit)
    function = sdpa_attention_forward if is_small and keywords.get("cu_seq_lens_q") is None else attention
    return function(module, query, key, *arguments, **keywords)


def attention_after_eager(
    module: nn.Module, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Reads masks as the model's own function does, and calls that one for the weights."""
    if keywords.get("output_attentions", getattr(module.config, "output_attentions", False)):
        function = eager.own_function(module)
        assert function is not None
        return function(module, *arguments, **keywords)
    keywords.update(is_causal=False, sliding_window=None)
    return attention(module, *arguments, **keywords)


_agreeing: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


@torch.compiler.assume_constant_result
def _agrees_with_eager(module: nn.Module) -> bool:
    if module not in _agreeing:
        _agreeing[module] = eager.agrees_with_eager(module, attention_after_eager)
    return _agreeing[module]


def attention_by_name(module: nn.Module, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    """transformers lets any model ask for a registered name, also one that only its own code can serve."""
    config = getattr(module, "config", None)
    own = None if config is None or eager.suits_sdpa(type(config)) else eager.own_function(module)
    if own is None:
        return attention(module, *arguments, **keywords)
    return (attention_after_eager if _agrees_with_eager(module) else own)(module, *arguments, **keywords)


def mask_by_name(*arguments: Any, config: Any = None, **keywords: Any) -> Tensor | None:
    """A model that SDPA cannot serve adds its mask to the scores."""
    build: Any = sdpa_mask if config is None or eager.suits_sdpa(type(config)) else eager_mask
    return build(*arguments, config=config, **keywords)


AttentionInterface.register(IMPLEMENTATION, attention_by_name)
AttentionMaskInterface.register(IMPLEMENTATION, mask_by_name)
AttentionInterface.register(AFTER_SDPA, attention_after_sdpa)
AttentionMaskInterface.register(AFTER_SDPA, sdpa_mask)
AttentionInterface.register(AFTER_EAGER, attention_after_eager)
AttentionMaskInterface.register(AFTER_EAGER, eager_mask)
