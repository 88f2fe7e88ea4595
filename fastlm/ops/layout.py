"""Brings tensors into the strides that the kernels are promised, copying only where it must.

A negated view (`is_neg`) holds the opposite of its values in memory, so each function resolves that too.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm import backends
from fastlm.ops import dispatch

# On fewer, torch's copy has finished before ours could start.
_WORTH_A_KERNEL = 1 << 15


def contiguous(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_neg()  # torch.compile cannot trace is_neg
    return tensor if tensor.is_contiguous() else _copied(tensor)


def unit_stride(tensor: Tensor) -> Tensor:
    """With a last stride of 1."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else _copied(tensor)


def _copied(tensor: Tensor) -> Tensor:
    """Contiguous. On the CPU, torch transposes an element at a time."""
    if not (tensor.is_cpu and tensor.ndim <= 4 and dispatch.route(tensor) == dispatch.DIRECT):
        return tensor.contiguous()
    if tensor.numel() >= _WORTH_A_KERNEL and tensor.dtype in backends.KERNEL_DTYPES:
        for dimension, stride in enumerate(tensor.stride()[:-1]):
            if stride == 1 and tensor.shape[dimension] > 1 < tensor.shape[-1]:
                out = tensor.new_empty(tensor.shape)
                views = (x.movedim(dimension, -2)[(None,) * (4 - x.ndim)] for x in (tensor, out))
                if backends.launch("transposed_copy", *views):
                    return out
    return tensor.contiguous()


def flat(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width], with any strides."""
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, -1)


def rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width], with a last stride of 1."""
    tensor = unit_stride(tensor)
    return tensor if tensor.ndim == 2 else flat(tensor)


def stacks(*tensors: Tensor | None) -> Sequence[Any]:
    """Tensors of one shape as `rows`, unless a kernel can take them as they are: views cost time."""
    for tensor in tensors:
        if tensor is not None and not (
            2 <= tensor.ndim <= 4 and tensor.is_contiguous() and not tensor.is_neg()
        ):
            return [None if tensor is None else rows(tensor) for tensor in tensors]
    return tensors


def empty_rows(like: Tensor) -> Tensor:
    """A contiguous output."""
    if like.is_contiguous():
        return torch.empty_like(like)
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def heads_inside(tensor: Tensor) -> bool:
    """Whether a [B,H,L,D] tensor lies in memory as [B,L,H,D], as it does straight after a projection."""
    strides = tensor.stride()
    return strides[1] < strides[2]


def empty_heads(like: Tensor, size: int) -> Tensor:
    """An output [B,H,L,size] whose heads and positions lie in memory as those of `like` do."""
    batch, heads, length, own_size = like.shape
    if size == own_size and like.is_contiguous() and (length == 1 or heads > 1):
        return torch.empty_like(like)
    if length > 1 and heads_inside(like):
        strides = (length * heads * size, size, heads * size, 1)
        return like.new_empty_strided((batch, heads, length, size), strides)
    return like.new_empty(batch, heads, length, size)


def lay_out_like(like: Tensor, heads: Tensor) -> Tensor:
    """A result of the reference, in the strides of `empty_heads`."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2) if heads_inside(like) else heads.contiguous()
