"""Brings tensors into the strides that the kernels are promised, copying only where it must.

A negated view (`is_neg`) holds the opposite of its values in memory, so each function resolves that too.
"""

import torch
from torch import Tensor


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def unit_stride(tensor: Tensor) -> Tensor:
    """With a last stride of 1."""
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def flat(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width], with any strides."""
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, -1)


def rows(tensor: Tensor) -> Tensor:
    """[..., width] as [rows, width], with a last stride of 1."""
    return unit_stride(tensor if tensor.ndim == 2 else flat(tensor))


def stack(tensor: Tensor) -> Tensor:
    """`rows`, unless a kernel can take the tensor as it is: each view costs a microsecond or more."""
    if 2 <= tensor.ndim <= 4 and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return rows(tensor)


def stacks(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """`stack` of two tensors of one shape, which keep one shape."""
    first, second = stack(first), stack(second)
    return (first, second) if first.ndim == second.ndim else (rows(first), rows(second))


def empty_rows(like: Tensor) -> Tensor:
    """A contiguous output."""
    if like.is_contiguous():
        return torch.empty_like(like)
    return torch.empty_like(like, memory_format=torch.contiguous_format)


def shaped_like(result: Tensor, tensor: Tensor) -> Tensor:
    """Undoes `rows` or `stack`."""
    return result if result.ndim == tensor.ndim else result.view_as(tensor)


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
