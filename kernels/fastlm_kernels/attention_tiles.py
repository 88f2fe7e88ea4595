"""What every attention kernel does to a tile: find it, load it, score it and mask it.

`queries` and `keys` are positions within the sequence, shaped to broadcast into a tile of scores, so the
same helpers serve a tile and its transpose. A tile is MASKED unless all its scores are known to be visible.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fastlm_kernels.maths import INFINITY, LOG2_E, tanh

# Neighbouring programs take the same tile of this many heads: few enough that their keys stay in L2, and
# enough that the long tiles of a causal call all start early.
SECTION = tl.constexpr(8)


class Sequence(NamedTuple):
    index: Any
    batch: Any  # int64; 0 when packed
    query_start: Any
    key_start: Any
    queries: Any
    keys: Any


@triton.jit
def _packed_span(starts, index, total):
    start = tl.minimum(tl.maximum(tl.load(starts + index), 0), total)
    return start, tl.minimum(tl.maximum(tl.load(starts + index + 1), start), total) - start


@triton.jit
def locate(problem, heads, TILE: tl.constexpr, OF_KEYS: tl.constexpr):
    """This program's sequence, head and first row. In the packed layout the tile may be empty."""
    program = tl.program_id(0)
    length = problem.keys if OF_KEYS else problem.queries
    if problem.packing is not None:
        tiles = length // TILE + problem.sequences
        columns = heads
    else:
        tiles = (length + TILE - 1) // TILE
        columns = heads * problem.sequences
    first_column = program // (SECTION * tiles) * SECTION
    width = tl.minimum(columns - first_column, SECTION)
    column = first_column + program % (SECTION * tiles) % width
    tile = program % (SECTION * tiles) // width
    if not OF_KEYS:
        tile = tiles - 1 - tile

    if problem.packing is not None:
        # Sequence s has the tiles from starts[s] // TILE + s on.
        starts = problem.packing.key_starts if OF_KEYS else problem.packing.query_starts
        index = 0
        for first in range(1, problem.sequences, 256):
            later = first + tl.arange(0, 256)
            exists = later < problem.sequences
            first_tiles = tl.load(starts + later, mask=exists, other=0) // TILE + later
            index += tl.sum((exists & (first_tiles <= tile)).to(tl.int32))
        query_start, queries = _packed_span(problem.packing.query_starts, index, problem.queries)
        key_start, keys = _packed_span(problem.packing.key_starts, index, problem.keys)
        tile = tl.maximum(tile - (key_start if OF_KEYS else query_start) // TILE - index, 0)
        sequence = Sequence(index, tl.cast(0, tl.int64), query_start, key_start, queries, keys)
    else:
        if problem.SHARED_BIAS:
            column = column % problem.sequences * heads + column // problem.sequences
        index = column // heads
        keys = problem.keys
        if problem.key_lengths is not None:
            keys = tl.minimum(tl.maximum(tl.load(problem.key_lengths + index), 0), problem.keys)
        sequence = Sequence(index, index.to(tl.int64), 0, 0, problem.queries, keys)
    return sequence, column % heads, tile * TILE


@triton.jit
def address(view, batch, head, rows, columns):
    start = view.data + (batch * view.batch + tl.cast(head, tl.int64) * view.head) * view.UNIT
    return start + tl.cast(rows, tl.int64) * view.row * view.UNIT + tl.cast(columns, tl.int64) * view.column


@triton.jit
def row_offsets(problem, sequence, head, queries):
    """Into a contiguous [B,H,Lq] tensor."""
    return (sequence.batch * problem.heads + head) * problem.queries + sequence.query_start + queries


@triton.jit
def _load_padded(rows, present, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    if present is None and SIZE == WIDTH:
        tile = tl.load(rows + columns)
    elif present is None:
        tile = tl.load(rows + columns, mask=columns < SIZE, other=0.0)
    elif SIZE == WIDTH:
        tile = tl.load(rows + columns, mask=present[:, None], other=0.0)
    else:
        tile = tl.load(rows + columns, mask=present[:, None] & (columns < SIZE), other=0.0)
    return tile


@triton.jit
def load_rows(
    view, descriptor, batch, head, first, present, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    """[ROWS, WIDTH]. A row that is not `present` is 0, whatever memory holds; None means that all are.

    A descriptor ignores `present`, and gives 0 only past the tensor's end.
    """
    if descriptor is not None:
        tile = descriptor.load([batch.to(tl.int32), head, first, 0]).reshape(ROWS, WIDTH)
    else:
        rows = address(view, batch, head, first, 0) + tl.arange(0, ROWS)[:, None] * view.row * view.UNIT
        tile = _load_padded(rows, present, SIZE, WIDTH)
    return tile


@triton.jit
def load_keys(
    problem,
    view,
    descriptor,
    sequence,
    head,
    first,
    present,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """`load_rows` from k or v, through the page table if there is one. `head` counts key heads."""
    if problem.paging is not None:
        keys = first + tl.arange(0, ROWS)
        entries = (
            problem.paging.table + sequence.batch * problem.paging.width + keys // problem.paging.page_size
        )
        pages = tl.load(entries, mask=keys < sequence.keys, other=0)
        pages = tl.minimum(tl.maximum(pages, 0), problem.paging.pages - 1).to(tl.int64)
        rows = address(view, pages, head, keys % problem.paging.page_size, 0)
        tile = _load_padded(rows[:, None], present, SIZE, WIDTH)
    else:
        first += sequence.key_start
        tile = load_rows(view, descriptor, sequence.batch, head, first, present, ROWS, SIZE, WIDTH)
    return tile


@triton.jit
def store_rows(view, batch, head, first, count, tile, SIZE: tl.constexpr):
    """Stores at most `count` rows."""
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = tl.arange(0, tile.shape[1])[None, :]
    addresses = address(view, batch, head, first, 0) + rows.to(tl.int64) * view.row * view.UNIT + columns
    tl.store(addresses, tile.to(view.data.dtype.element_ty), mask=(rows < count) & (columns < SIZE))


@triton.jit
def first_seen_key(problem, sequence):
    first = 0
    if problem.left is not None:
        first = tl.maximum(sequence.keys - sequence.queries - problem.left, 0)
    return first


@triton.jit
def keys_present(problem, sequence, head, keys):
    """Which keys some query sees. The others must not even be multiplied by 0, for they may hold NaN."""
    present = keys < sequence.keys
    if problem.key_mask is not None:
        shown = tl.load(address(problem.key_mask, sequence.batch, head, 0, keys), mask=present, other=0)
        present = shown != 0
    if problem.left is not None:
        present &= keys >= first_seen_key(problem, sequence)
    return present


@triton.jit
def load_scores(view, sequence, head, queries, keys, other):
    """A tile of the mask or the bias, whose rows are padded to a multiple of 16."""
    inside = (queries < sequence.queries) & (keys < (sequence.keys + 15) // 16 * 16)
    return tl.load(address(view, sequence.batch, head, queries, keys), mask=inside, other=other)


@triton.jit
def window_margin(problem, sequence, queries, keys):
    """Negative where the window hides the key, and past the last key."""
    positions = queries + (sequence.keys - sequence.queries)
    last = sequence.keys - 1
    if problem.right is not None:
        last = tl.minimum(positions + problem.right, last)
    margin = last - keys
    if problem.left is not None:
        margin |= keys - (positions - problem.left)
    return margin


@triton.jit
def score_tile(problem, sequence, head, products, queries, keys, present, MASKED: tl.constexpr):
    """The scores, -inf where hidden, and the softcap's derivative. `present` is shaped like `keys`."""
    scores = products
    slope = 1.0
    if not problem.LATE_SCALE:
        scores = products * problem.scale
    if problem.softcap is not None:
        capped = tanh(scores * (1 / problem.softcap))
        scores = capped * problem.softcap
        slope = 1 - capped * capped
    if problem.slopes is not None:
        distances = tl.abs(queries + (sequence.keys - sequence.queries) - keys)
        scores -= tl.load(address(problem.slopes, sequence.index, head, 0, 0)) * distances.to(tl.float32)
    if problem.bias is not None:
        bias = load_scores(problem.bias, sequence, head, queries, keys, 0.0).to(tl.float32)
        scores += bias
    if MASKED:
        # The margin's sign makes a ceiling of +inf or -inf, in fewer instructions than booleans take.
        # The minimum turns a hidden NaN into -inf, and a visible one into +inf, which yields NaN again.
        margin = window_margin(problem, sequence, queries, keys)
        if problem.key_mask is not None:
            margin |= present.to(tl.int32) - 1
        if problem.mask is not None:
            margin |= load_scores(problem.mask, sequence, head, queries, keys, 0).to(tl.int32) - 1
        ceiling = ((margin & -0x80000000) | 0x7F800000).to(tl.float32, bitcast=True)
        if problem.bias is not None:
            ceiling = tl.where(bias == -INFINITY, bias, ceiling)
        scores = tl.minimum(scores, ceiling)
    return scores, slope


@triton.jit
def exponent_rate(problem):
    """A weight is 2**((score - largest) * rate). Subtracting first keeps it right for huge scores."""
    return problem.scale * LOG2_E if problem.LATE_SCALE else LOG2_E


@triton.jit
def dropout_keeps(problem, sequence, head, first_query, first_key, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """[QUERIES, KEYS]. One Philox call gives the words of four neighbouring keys."""
    zeros = tl.zeros([QUERIES, KEYS // 4], tl.uint32)
    quads = zeros + (first_key // 4 + tl.arange(0, KEYS // 4)[None, :]).to(tl.uint32)
    queries = zeros + (first_query + tl.arange(0, QUERIES)[:, None]).to(tl.uint32)
    stream = zeros + (sequence.index * problem.heads + head).to(tl.uint32)
    first, second, third, fourth = tl.philox(tl.load(problem.dropout.seed), quads, queries, stream, zeros)
    words = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    return (words ^ 0x80000000).to(tl.int32, bitcast=True) >= problem.dropout.threshold
