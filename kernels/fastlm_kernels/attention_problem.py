"""One attention call as its kernels receive it. An option that is None compiles to nothing."""

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import INTERPRETED, ceil_div, next_power_of_2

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
    # The first three strides count this many elements. Triton only notices multiples of 16, and would read a
    # head of 40 or 72 element by element.
    UNIT: tl.constexpr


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
    # The sequences share a bias, so those of one head run together while it is in L2.
    SHARED_BIAS: tl.constexpr
    PRECISION: tl.constexpr


_UNITS = {unit: tl.constexpr(unit) for unit in (1, 4, 8)}


def view(tensor: Tensor) -> View:
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    batch, head, row, column = (0 if size == 1 else stride for size, stride in sizes_and_strides)
    common = math.gcd(batch, head, row, 16)
    unit = common if common in _UNITS else 1
    data = tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
    return View(data, batch // unit, head // unit, row // unit, column, _UNITS[unit])


def rows_view(tensor: Tensor) -> View:
    """For a tensor that is read a tile of rows at a time."""
    return view(tensor if tensor.stride(2) < MAX_ROW_STRIDE else tensor.contiguous())


def _scores_view(tensor: Tensor) -> View:
    """A mask or bias whose rows can be read in aligned runs of 16. One that cannot be is copied and padded,
    which costs far less than reading it element by element in every head."""
    found = view(tensor)
    alignment = tensor.shape[3] | found.batch | found.head | found.row | tensor.data_ptr()
    if found.column == 0 or (found.column == found.UNIT.value == 1 and alignment % 16 == 0):
        return found
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    padded = distinct.new_zeros((*distinct.shape[:3], ceil_div(tensor.shape[3], 16) * 16))
    padded[..., : tensor.shape[3]] = distinct.detach()
    return view(padded)


def _widths(q: Tensor, v: Tensor) -> tuple[int, int]:
    """The tiles' widths for keys and for values.

    They are kept equal up to 128 bytes, which gives both one pattern in shared memory. With two patterns at
    one address, the ptxas of Triton 3.6 leaves Hopper's matrix descriptors unset, and the results are wrong.
    """
    least = 32 if q.dtype == torch.float32 else 16
    key, value = (max(next_power_of_2(tensor.shape[3]), least) for tensor in (q, v))
    return max(key, min(value, 64)), max(value, min(key, 64))


def _precision(q: Tensor) -> str | None:
    """Six bfloat16 products on the tensor cores are as accurate as float32's own, and 4 times as fast."""
    if q.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return None
    return "ieee" if INTERPRETED else "bf16x6"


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
    bias = None if options.bias is None else _scores_view(options.bias)
    key_width, value_width = _widths(q, v)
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
        mask=None if options.mask is None else _scores_view(options.mask),
        key_mask=None if options.key_mask is None else view(options.key_mask[:, None, None]),
        bias=bias,
        slopes=None if options.alibi_slopes is None else view(options.alibi_slopes[:, :, None, None]),
        sinks=options.sinks,
        dropout=dropout,
        packing=packing,
        key_lengths=options.key_lengths,
        paging=paging,
        KEY_SIZE=tl.constexpr(key_size),
        VALUE_SIZE=tl.constexpr(v.shape[3]),
        KEY_WIDTH=tl.constexpr(key_width),
        VALUE_WIDTH=tl.constexpr(value_width),
        LATE_SCALE=tl.constexpr(plain and 1e-10 < options.scale < 1e10),
        NO_PADDING=tl.constexpr(no_padding),
        SHARED_BIAS=tl.constexpr(bias is not None and bias.batch == 0 and bias.head != 0),
        PRECISION=tl.constexpr(_precision(q)),
    )


def count_programs(problem: Problem, heads: int, length: int, tile: int) -> int:
    """A packed sequence may start a new tile, so each is allowed one more."""
    if problem.packing is not None:
        return heads * (length // tile + problem.sequences)
    return heads * problem.sequences * ceil_div(length, tile)
