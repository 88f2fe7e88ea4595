"""torch.nn.functional on fastlm's kernels, with torch's signatures and result dtypes.

What no kernel serves, such as a tensor subclass, a nested tensor or complex numbers, goes to torch's own
function. Any name that is not defined here is torch's too.

Example:
    import fastlm.nn.functional as F
    q, k, v = torch.randn(3, 2, 8, 512, 64)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as torch_functional

from fastlm.nn.products import torch_is_faster
from fastlm.ops import dispatch, matmul
from fastlm.ops import softmax as softmaxes
from fastlm.ops.attention import attention
from fastlm.ops.checks import FLOATING, HALF
from fastlm.ops.cross_entropy import cross_entropy as _cross_entropy
from fastlm.ops.gated_activation import activate
from fastlm.ops.linear import are_plain
from fastlm.ops.linear_cross_entropy import linear_cross_entropy as _linear_cross_entropy
from fastlm.ops.norm import checked_options, norm
from fastlm.options import ACTIVATIONS, NormOptions
from fastlm.reference.precision import autocasting

__all__ = [
    "cross_entropy",
    "gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
]

_GELUS = {"none": ACTIVATIONS.index("gelu"), "tanh": ACTIVATIONS.index("gelu_tanh")}
# On fewer elements, torch's softmax has finished before ours could start.
_FEW_IN_FLOAT32 = 1 << 14
_FEW_IN_HALF = 1 << 11
_SILU = ACTIVATIONS.index("silu")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch_functional, name)


def is_ordinary(*tensors: Any) -> bool:
    """Whether these are dense tensors of torch's own class, the first of floating point. None is skipped."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in dispatch.PLAIN_TENSORS
            or tensor.layout is not torch.strided
            or tensor.is_nested
        ):
            return False
    return tensors[0] is not None and tensors[0].dtype in FLOATING


def _is_small(scores: Tensor, in_half: int = _FEW_IN_HALF) -> bool:
    if type(scores) is not Tensor or not scores.is_cpu:
        return False
    return dispatch.is_small(scores.numel(), in_half if scores.dtype in HALF else _FEW_IN_FLOAT32)


def is_widened(input: Tensor) -> bool:
    """On a GPU, autocast gives norms and softmax a float32 result, which torch's kernels write directly."""
    return not input.is_cpu and input.dtype in HALF and autocasting(input)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """query [...,Lq,D] over key [...,Lk,D] and value [...,Lk,Dv]. `is_causal` aligns to the first key."""
    scale = float(scale) if type(scale) is Tensor else scale
    if is_ordinary(query, key, value, attn_mask) and query.numel() and value.numel() and dropout_p != 1:
        if _are_heads(query.shape, key.shape, value.shape, enable_gqa):
            return attend(query, key, value, attn_mask, is_causal, dropout_p=dropout_p, scale=scale)
        if min(query.ndim, key.ndim, value.ndim) >= (3 if enable_gqa else 2) and key.numel():
            shape, query, key, value, attn_mask = _as_heads(query, key, value, attn_mask, enable_gqa)
            out = attend(query, key, value, attn_mask, is_causal, dropout_p=dropout_p, scale=scale)
            return out.reshape(*shape, *out.shape[2:])
    return torch_functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _are_heads(query: torch.Size, key: torch.Size, value: torch.Size, grouped: bool) -> bool:
    if not len(query) == len(key) == len(value) == 4:
        return False
    alike = query[0] == key[0] == value[0] and key[1] == value[1]
    return alike and (grouped or key[1] == query[1] or key[1] == 1)


def _as_heads(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Any, Tensor, Tensor, Tensor, Tensor | None]:
    """Broadcasts the leading dimensions and folds them into two. The first result is what they were."""
    if grouped:
        heads = query.shape[-3]
        if heads % key.shape[-3] or heads % value.shape[-3]:
            raise ValueError(
                f"key and value have {key.shape[-3]} and {value.shape[-3]} heads; expected to divide {heads}"
            )
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
    shape = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    outer = tuple(shape[:-1]) or (1,)
    heads = shape[-1] if shape else 1
    query, key, value = (x.expand(*outer, heads, -1, -1).flatten(0, -4) for x in (query, key, value))
    if mask is not None and mask.ndim > 3:
        mask = mask.expand(*outer, -1, -1, -1).flatten(0, -4)
    return shape, query, key, value, mask


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    *,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`fastlm.attention` under torch's conventions: one mask of either kind, causal from the first key."""
    queries, keys = query.shape[2], key.shape[2]
    if mask is not None:
        mask = mask if mask.ndim >= 4 else mask[(None,) * (4 - mask.ndim)]
        if mask.is_floating_point():
            bias, mask = mask if bias is None else bias + mask, None
        elif key_mask is None and mask.shape[1:] == (1, 1, keys) and mask.shape[0] == query.shape[0]:
            key_mask, mask = mask[:, 0, 0], None
    if bias is not None and dispatch.any_autocast() and bias.dtype in HALF:
        (bias,) = dispatch.autocast(bias)
    if is_causal and keys > queries:
        key, value = key[:, :, :queries], value[:, :, :queries]
        mask, key_mask, bias = (None if x is None else x[..., :queries] for x in (mask, key_mask, bias))
    elif is_causal and keys < queries:
        options["window"] = (None, queries - keys)
        is_causal = False
    return attention(query, key, value, mask=mask, key_mask=key_mask, bias=bias, causal=is_causal, **options)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-05,
) -> Tensor:
    """Over the last dimensions, which have `normalized_shape`, as do `weight` and `bias`."""
    out = _norm(input, normalized_shape, weight, bias, eps, True)
    return torch_functional.layer_norm(input, normalized_shape, weight, bias, eps) if out is None else out


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Over the last dimensions. `eps` defaults to the epsilon of float32, or of a float64 input."""
    out = _norm(input, normalized_shape, weight, None, eps, False)
    return torch_functional.rms_norm(input, list(normalized_shape), weight, eps) if out is None else out


def _norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
) -> Tensor | None:
    """None for a call that is torch's to serve, or to refuse in its own words."""
    if not is_ordinary(input, weight, bias) or is_widened(input) or not isinstance(shape, (tuple, list)):
        return None
    dtype = input.dtype
    if eps is None and not center:
        eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    eps = float(eps) if type(eps) is Tensor else eps
    shape = tuple(shape)
    if not shape or tuple(input.shape)[-len(shape) :] != shape or eps is None or not 0 <= eps < math.inf:
        return None
    ready = input.is_cpu and type(eps) is float and not torch.compiler.is_dynamo_compiling()
    for parameter in (weight, bias):
        if parameter is not None:
            if parameter.shape != shape or (
                parameter.dtype is not dtype and parameter.dtype != torch.float32
            ):
                return None
            ready = ready and parameter.is_cpu and parameter.is_contiguous() and not parameter.is_neg()
    if len(shape) == 1:
        # What `checked_options` would look at again, for two microseconds.
        options = (
            NormOptions(weight, bias, eps, center)
            if ready
            else checked_options(input, weight, bias, eps, center)
        )
        return norm(input, None, options)[0]
    x = input.flatten(-len(shape))
    weight, bias = (None if parameter is None else parameter.flatten() for parameter in (weight, bias))
    return norm(x, None, checked_options(x, weight, bias, eps, center))[0].reshape(input.shape)


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Along `dim`, after a cast to `dtype`."""
    return tempered_softmax(input, dim, dtype, 1.0, False)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Along `dim`, after a cast to `dtype`."""
    return tempered_softmax(input, dim, dtype, 1.0, True)


def tempered_softmax(
    input: Tensor, dim: int | None, dtype: torch.dtype | None, temperature: float, log: bool
) -> Tensor:
    served = temperature != 1 or not _is_small(input)
    served = served and is_ordinary(input) and not is_widened(input) and (dtype is None or dtype in FLOATING)
    # Along any other dimension than the last, only the CPU's eager calls need no transposing.
    if (
        served
        and dim is not None
        and (dim in (-1, input.ndim - 1) or temperature != 1 or dispatch.can_read(input))
    ):
        ours = softmaxes.log_softmax if log else softmaxes.softmax
        return ours(input if dtype is None else input.to(dtype), dim, temperature=temperature)
    theirs = torch_functional.log_softmax if log else torch_functional.softmax
    return theirs(input if temperature == 1 else input / temperature, dim, 5, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`fastlm.cross_entropy`, with the loss in torch's dtype."""
    label_smoothing = float(label_smoothing) if type(label_smoothing) is Tensor else label_smoothing
    arguments = (input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
    if _is_small(input, _FEW_IN_FLOAT32) and not input.requires_grad:
        return torch_functional.cross_entropy(*arguments)
    # The kernel takes class ids for rows of logits. torch also lets a single row's id have a dimension.
    if not is_ordinary(input, target, weight) or not input.numel() or target.ndim != input.ndim - 1:
        return torch_functional.cross_entropy(*arguments)
    return _in_torchs_dtype(_cross_entropy(*arguments), input)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`fastlm.linear_cross_entropy`, with the loss in torch's dtype."""
    loss = _linear_cross_entropy(
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        options=options,
    )
    return _in_torchs_dtype(loss, input)


def _in_torchs_dtype(loss: Tensor, input: Tensor) -> Tensor:
    return loss if loss.dtype is input.dtype or autocasting(input) else loss.to(input.dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias. Only on the CPU is there a faster product than torch's."""
    plain = type(input) in dispatch.PLAIN_TENSORS and type(weight) in dispatch.PLAIN_TENSORS
    if not (plain and input.is_cpu and weight.ndim == 2) or torch_is_faster(input, weight, weight.size(0)):
        return torch_functional.linear(input, weight, bias)
    if is_ordinary(input, weight, bias):
        if dispatch.any_autocast():
            input, weight, bias = dispatch.autocast(input, weight, bias)
        if are_plain(input, weight, bias):
            return matmul.linear(input, weight, bias)
    return torch_functional.linear(input, weight, bias)


def gelu(input: Tensor, *, approximate: str = "none") -> Tensor:
    """`approximate` is "none" or "tanh"."""
    if is_ordinary(input) and approximate in _GELUS and input.is_contiguous():
        return activate(input, _GELUS[approximate])
    return torch_functional.gelu(input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """input * sigmoid(input)."""
    return (
        activate(input, _SILU)
        if is_ordinary(input) and not inplace and input.is_contiguous()
        else torch_functional.silu(input, inplace)
    )
