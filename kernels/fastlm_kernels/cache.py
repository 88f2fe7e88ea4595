"""Stores the newest keys and values in a KV cache, paged or not, rotating keys and queries on the way.

The work is split as for `rotary`: the first programs take the rows of k and v, and the others those of q.
Memory bounds it in a prefill, and the launch itself in decoding.
"""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import ceil_div, on_device, tile_for
from fastlm_kernels.rotary import TILES, copy_rows, locate_rows, rotate_rows, row_pointers


class CacheUpdate(Protocol):
    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None


class CacheLayout(Protocol):
    key_lengths: Tensor | None
    page_table: Tensor | None


@triton.jit
def _locate_tokens(tile, key_lengths, batches, heads, length, ROWS: tl.constexpr):
    """`locate_rows`, and each token's position: negative for padding and for a row that does not exist."""
    batch, head, token, exists = locate_rows(tile, batches, heads, length, ROWS)
    position = tl.load(key_lengths + batch, mask=exists, other=0) + (token - length)
    return batch, head, token, exists, position


@triton.jit
def _rotate(source, target, cos, sin, position, writable, positions, pairs, size, PAIRS: tl.constexpr):
    """Padding becomes zeros. A position past the table of angles becomes NaN, since a GPU cannot raise."""
    sign = tl.where(position < positions, 1.0, float("nan"))
    readable = writable & (position >= 0) & (position < positions)
    angles = position * pairs
    rotate_rows(
        source, target, cos + angles, sin + angles, sign, readable, writable, pairs, size, False, PAIRS
    )


@triton.jit(
    do_not_specialize=[
        "batches",
        "heads",
        "kv_heads",
        "length",
        "pages",
        "page_size",
        "table_width",
        "positions",
    ],
    do_not_specialize_on_alignment=["key_lengths", "page_table"],
)
def cache_append_kernel(
    q, rotated_q, k, k_cache, v, v_cache, cos, sin, key_lengths, page_table,
    q_strides, rotated_strides, k_strides, k_cache_strides, v_strides, v_cache_strides,
    batches, heads, kv_heads, length, pages, page_size, table_width, positions, pairs, key_size, value_size,
    ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    kv_tiles = tl.cdiv(batches.to(tl.int64) * kv_heads * length, ROWS)
    tile = tl.program_id(0)
    if tile < kv_tiles:
        batch, head, token, _, position = _locate_tokens(tile, key_lengths, batches, kv_heads, length, ROWS)
        has_slot = (position >= 0) & (position < page_size.to(tl.int64) * table_width)
        page = batch
        slot = position
        if page_table is not None:
            entry = page_table + batch * table_width + position // page_size
            page = tl.load(entry, mask=has_slot, other=-1).to(tl.int64)
            slot = position % page_size
            has_slot &= (page >= 0) & (page < pages)
        source = row_pointers(k, k_strides, batch, head, token)
        target = row_pointers(k_cache, k_cache_strides, page, head, slot)
        if cos is None:
            copy_rows(source, target, has_slot, has_slot, 0, key_size, 2 * PAIRS)
        else:
            _rotate(source, target, cos, sin, position, has_slot, positions, pairs, key_size, PAIRS)
        source = row_pointers(v, v_strides, batch, head, token)
        target = row_pointers(v_cache, v_cache_strides, page, head, slot)
        copy_rows(source, target, has_slot, has_slot, 0, value_size, 2 * PAIRS)
    elif cos is not None:
        batch, head, token, exists, position = _locate_tokens(
            tile - kv_tiles, key_lengths, batches, heads, length, ROWS
        )
        source = row_pointers(q, q_strides, batch, head, token)
        target = row_pointers(rotated_q, rotated_strides, batch, head, token)
        _rotate(source, target, cos, sin, position, exists, positions, pairs, key_size, PAIRS)


def cache_append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    rotated_q: Tensor | None,
    update: CacheUpdate,
    options: CacheLayout,
) -> None:
    batches, heads, length, key_size = q.shape
    pages, kv_heads, page_size, value_size = v_cache.shape
    table_width = 1 if options.page_table is None else options.page_table.shape[1]
    positions, pairs = (0, 0) if update.cos is None else update.cos.shape
    tile = tile_for(key_size // 2, TILES)
    programs = ceil_div(batches * kv_heads * length, tile.rows)
    if rotated_q is not None:
        programs += ceil_div(batches * heads * length, tile.rows)
    tensors = (q, rotated_q, update.k, k_cache, update.v, v_cache)
    strides = [None if x is None else x.stride()[:3] for x in tensors]
    with on_device(q):
        cache_append_kernel[(programs,)](
            *tensors, update.cos, update.sin, options.key_lengths, options.page_table, *strides,
            batches, heads, kv_heads, length, pages, page_size, table_width, positions, pairs,
            key_size, value_size, tile.rows, tile.columns, num_warps=tile.warps,
        )  # fmt: skip
