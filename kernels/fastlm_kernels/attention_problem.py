"""One attention call as its kernels receive it. An option that is None compiles to nothing."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import ceil_div, next_power_of_2

EXPERIMENT = {"FMA": False}
OPEN = 1 << 30  # a side of the window that hides nothing

# A tile's rows are addressed in 32 bits from its first one.
MAX_ROW_STRIDE = 1 << 23


class View(NamedTuple):
    """A 4-D tensor and its strides, 0 where it broadcasts."""

    data: Any
    batch: int
    head: int
    row: int
    column: int


class Packing(NamedTuple):
    query_starts: Tensor
    key_starts: Tensor


class Paging(NamedTuple):
    table: Tensor
    width: int
    page_size: int
    pages: int


class Dropout(NamedTuple):
    seed: Tensor
    threshold: int  # less 2**31, so that it is always an int32
    boost: float


class Problem(NamedTuple):
    """The only tuple that nests others. Triton 3.6 loses a nested tuple's constants (a stride of 1 is one)
    unless the outer tuple ends in a constant of its own."""

    q: View
    k: View
    v: View
    grad_out: View | None
    sequences: int
    heads: int
    group: int  # query heads for each key head
    queries: int
    keys: int  # of a cache, its capacity
    scale: float
    left: int | None
    right: int | None
    softcap: float | None
    mask: View | None
    key_mask: View | None  # [B,H,1,Lk]
    bias: View | None
    slopes: View | None  # [B,H,1,1]
    sinks: Tensor | None
    dropout: Dropout | None
    packing: Packing | None
    key_lengths: Tensor | None
    paging: Paging | None
    KEY_SIZE: tl.constexpr
    VALUE_SIZE: tl.constexpr
    KEY_WIDTH: tl.constexpr  # the sizes, rounded up to what a tile can have
    VALUE_WIDTH: tl.constexpr
    # Scores are then q.k alone, and the scale joins the exponential's own multiplication.
    LATE_SCALE: tl.constexpr
    # Every key is seen and every query sees one, so no row of the tensors needs to be kept out of a tile.
    NO_PADDING: tl.constexpr
    FMA: tl.constexpr
    PRECISION: tl.constexpr


def view(tensor: Tensor) -> View:
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return View(tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, *strides)


def rows_view(tensor: Tensor) -> View:
    """For a tensor that is read a tile of rows at a time."""
    return view(tensor if tensor.stride(2) < MAX_ROW_STRIDE else tensor.contiguous())


def describe(q: Tensor, k: Tensor, v: Tensor, options: Any, grad_out: Tensor | None = None) -> Problem:
    """`options` has the fields of fastlm's AttentionOptions."""
    batch, heads, queries, key_size = q.shape
    packing = paging = dropout = None
    if options.query_starts is not None:
        packing = Packing(options.query_starts, options.key_starts)
        batch = len(options.query_starts) - 1
    keys = k.shape[2]
    if options.page_table is not None:
        paging = Paging(options.page_table, options.page_table.shape[1], k.shape[2], k.shape[0])
        keys *= paging.width if paging.pages else 0
    if options.dropout_p:
        threshold = int(options.dropout_p * 2**32) - 2**31
        dropout = Dropout(options.dropout_seed, threshold, 1 / (1 - options.dropout_p))
    plain = options.bias is None and options.alibi_slopes is None and not options.softcap
    hiders = (options.mask, options.key_mask, options.bias, options.key_lengths, packing)
    no_padding = all(hider is None for hider in hiders) and -options.right <= keys - queries <= options.left
    use_tf32 = q.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Problem(
        rows_view(q),
        rows_view(k),
        rows_view(v),
        grad_out=None if grad_out is None else rows_view(grad_out),
        sequences=batch,
        heads=heads,
        group=heads // k.shape[1],
        queries=queries,
        keys=keys,
        scale=float(options.scale),
        left=None if options.left >= OPEN else options.left,
        right=None if options.right >= OPEN else options.right,
        softcap=float(options.softcap) or None,
        mask=None if options.mask is None else view(options.mask),
        key_mask=None if options.key_mask is None else view(options.key_mask[:, None, None]),
        bias=None if options.bias is None else view(options.bias),
        slopes=None if options.alibi_slopes is None else view(options.alibi_slopes[:, :, None, None]),
        sinks=options.sinks,
        dropout=dropout,
        packing=packing,
        key_lengths=options.key_lengths,
        paging=paging,
        KEY_SIZE=tl.constexpr(key_size),
        VALUE_SIZE=tl.constexpr(v.shape[3]),
        KEY_WIDTH=tl.constexpr(max(next_power_of_2(key_size), 16)),
        VALUE_WIDTH=tl.constexpr(max(next_power_of_2(v.shape[3]), 16)),
        LATE_SCALE=tl.constexpr(plain and 1e-10 < options.scale < 1e10),
        NO_PADDING=tl.constexpr(no_padding),
        FMA=tl.constexpr(EXPERIMENT["FMA"]),
        PRECISION=tl.constexpr(None if use_tf32 else "ieee"),
    )


def count_programs(problem: Problem, heads: int, length: int, tile: int) -> int:
    """A packed sequence may start a new tile, so each is allowed one more."""
    if problem.packing is not None:
        return heads * (length // tile + problem.sequences)
    return heads * problem.sequences * ceil_div(length, tile)
