"""Attention, forward, with every option and layout.

A program owns a tile of one head's queries and walks over the keys with a running softmax, first the tiles
that need no mask and then those that do. The tensor cores bound it. When there are too few queries to fill
the card, the keys are split over several programs and a second kernel merges them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.attention_plan import count_tiles, make_plan, start_walk, survey, tile_start
from fastlm_kernels.attention_problem import Problem, count_programs, describe, view
from fastlm_kernels.attention_tables import Tiles, describe_for_tma, launch_fitting, require_fitting_head
from fastlm_kernels.attention_tiles import (
    address,
    dropout_keeps,
    exponent_rate,
    first_seen_key,
    keys_present,
    load_keys,
    load_rows,
    locate,
    row_offsets,
    score_tile,
    store_rows,
)
from fastlm_kernels.launch import card, on_device
from fastlm_kernels.maths import INFINITY, LARGEST, LOG2_E

MIN_SPLIT_KEYS = 512


class RowStats(NamedTuple):
    """Weight = 2**((score - largest) * rate - log_sum); kept apart, for a huge bias would swallow log_sum.

    `largest` is +inf in a row that sees no key.
    """

    largest: Tensor
    log_sum: Tensor


@triton.jit
def _is_broken(problem, sequence):
    """Whether a cached sequence's length, or a page that it needs, is out of range."""
    broken = tl.load(problem.key_lengths + sequence.index) != sequence.keys
    if problem.paging is not None:
        table = problem.paging.table + sequence.batch * problem.paging.width
        end = (sequence.keys + problem.paging.page_size - 1) // problem.paging.page_size
        for first in range(first_seen_key(problem, sequence) // problem.paging.page_size, end, 256):
            entries = first + tl.arange(0, 256)
            pages = tl.load(table + entries, mask=entries < end, other=0)
            broken |= tl.max(((pages < 0) | (pages >= problem.paging.pages)).to(tl.int32)) > 0
    return broken


@triton.jit
def _finish(problem, out, lse, stats, sequence, head, first_query, values, largest, total):
    """Adds the sink, divides by the total and stores a tile's results."""
    if problem.key_lengths is not None:
        total = tl.where(_is_broken(problem, sequence), float("nan"), total)
    empty = total == 0
    top = largest * problem.scale if problem.LATE_SCALE else largest
    rise = tl.zeros_like(top)
    if problem.sinks is not None:
        sink = tl.load(problem.sinks + head)
        top = tl.where(empty, tl.maximum(sink, -LARGEST), top)
        rise = tl.maximum(sink - top, 0.0)
        top = tl.maximum(top, sink)
        total = total * tl.exp(-rise) + tl.exp(sink - top)
    factor = tl.exp(-rise) / total
    if problem.dropout is not None:
        factor *= problem.dropout.boost
    values = tl.where(empty[:, None], 0.0, values * factor[:, None])

    first_row = sequence.query_start + first_query
    store_rows(
        out, sequence.batch, head, first_row, sequence.queries - first_query, values, problem.VALUE_SIZE
    )
    queries = first_query + tl.arange(0, values.shape[0])
    inside = queries < sequence.queries
    offsets = row_offsets(problem, sequence, head, queries)
    if lse is not None:
        tl.store(lse + offsets, top + tl.log(total), mask=inside)
    if stats is not None:
        # A visible NaN has made `largest` +inf, which must not pass for an empty row.
        largest = tl.where(total == total, largest, total)
        tl.store(stats.largest + offsets, tl.where(empty, INFINITY, largest), mask=inside)
        tl.store(stats.log_sum + offsets, tl.where(empty, 0.0, tl.log2(total) + rise * LOG2_E), mask=inside)


@triton.jit
def _partial_rows(problem, partials, sequence, head, queries, split):
    """`partials` is [splits, B * H, Lq, VALUE_WIDTH + 2]: the values, the largest score and the total."""
    return address(partials, split, sequence.batch * problem.heads + head, sequence.query_start + queries, 0)


@triton.jit
def attention_kernel(
    problem,
    out,
    lse,
    stats,
    plan,
    partials,
    k_descriptor,
    v_descriptor,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
):
    sequence, head, first_query = locate(problem, problem.heads, OWN, False)
    key_head = head // problem.group
    queries = first_query + tl.arange(0, OWN)
    inside = queries < sequence.queries
    first_row = sequence.query_start + first_query
    q = load_rows(
        problem.q, None, sequence.batch, head, first_row, inside, OWN, problem.KEY_SIZE, problem.KEY_WIDTH
    )
    walk = start_walk(problem, plan, sequence, head, first_query, OWN, STEP, False)
    rate = exponent_rate(problem)
    values = tl.zeros([OWN, problem.VALUE_WIDTH], tl.float32)
    largest = tl.full([OWN], -LARGEST, tl.float32)
    total = tl.zeros([OWN], tl.float32)

    for MASKED in tl.static_range(2):
        begin = 0
        end = count_tiles(walk, MASKED)
        if partials is not None:
            share = tl.cdiv(end, tl.num_programs(1))
            begin = tl.program_id(1) * share
            end = tl.minimum(begin + share, end)
        for index in range(begin, end):
            first = tile_start(plan, walk, index, STEP, MASKED)
            keys = first + tl.arange(0, STEP)
            present = keys_present(problem, sequence, head, keys)
            k = load_keys(
                problem, problem.k, k_descriptor, sequence, key_head, first,
                keys < sequence.keys if MASKED else None, STEP, problem.KEY_SIZE, problem.KEY_WIDTH,
            )  # fmt: skip
            products = tl.dot(q, k.T, input_precision=problem.PRECISION)
            scores, _ = score_tile(
                problem, sequence, head, products, queries[:, None], keys[None, :], present[None, :], MASKED
            )
            raised = tl.maximum(largest, tl.max(scores, 1))
            shrink = tl.exp2((largest - raised) * rate)
            weights = tl.exp2((scores - raised[:, None]) * rate)
            largest = raised
            total = total * shrink + tl.sum(weights, 1)
            if problem.dropout is not None:
                weights = tl.where(
                    dropout_keeps(problem, sequence, head, first_query, first, OWN, STEP), weights, 0.0
                )
            v = load_keys(
                problem, problem.v, v_descriptor if problem.NO_PADDING or not MASKED else None,
                sequence, key_head, first, present if MASKED else None,
                STEP, problem.VALUE_SIZE, problem.VALUE_WIDTH,
            )  # fmt: skip
            values = tl.dot(
                weights.to(v.dtype), v, values * shrink[:, None], input_precision=problem.PRECISION
            )

    if partials is None:
        _finish(problem, out, lse, stats, sequence, head, first_query, values, largest, total)
    else:
        rows = _partial_rows(problem, partials, sequence, head, queries, tl.program_id(1))
        tl.store(rows[:, None] + tl.arange(0, problem.VALUE_WIDTH)[None, :], values, mask=inside[:, None])
        tl.store(rows + problem.VALUE_WIDTH, largest, mask=inside)
        tl.store(rows + problem.VALUE_WIDTH + 1, total, mask=inside)


@triton.jit(do_not_specialize=["splits"])
def attention_merge_kernel(problem, out, lse, stats, partials, splits, OWN: tl.constexpr):
    sequence, head, first_query = locate(problem, problem.heads, OWN, False)
    queries = first_query + tl.arange(0, OWN)
    inside = queries < sequence.queries
    rate = exponent_rate(problem)
    values = tl.zeros([OWN, problem.VALUE_WIDTH], tl.float32)
    largest = tl.full([OWN], -LARGEST, tl.float32)
    total = tl.zeros([OWN], tl.float32)
    for split in range(splits):
        rows = _partial_rows(problem, partials, sequence, head, queries, split)
        part = tl.load(
            rows[:, None] + tl.arange(0, problem.VALUE_WIDTH)[None, :], mask=inside[:, None], other=0.0
        )
        part_largest = tl.load(rows + problem.VALUE_WIDTH, mask=inside, other=0.0)
        part_total = tl.load(rows + problem.VALUE_WIDTH + 1, mask=inside, other=0.0)
        raised = tl.maximum(largest, part_largest)
        shrink = tl.exp2((largest - raised) * rate)
        share = tl.exp2((part_largest - raised) * rate)
        values = values * shrink[:, None] + part * share[:, None]
        total = total * shrink + part_total * share
        largest = raised
    _finish(problem, out, lse, stats, sequence, head, first_query, values, largest, total)


def split_stats(memory: Tensor) -> RowStats:
    return RowStats(*memory.view(2, *memory.shape[:3]))


def _count_splits(problem: Problem, programs: int, tiles: Tiles) -> int:
    keys = problem.keys if problem.left is None else min(problem.keys, problem.left + problem.queries)
    return max(1, min(2 * card().processors // programs, keys // MIN_SPLIT_KEYS)) if tiles.own <= 32 else 1


def attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, options: Any, saved: list[Any] | None
) -> None:
    """Raises NotImplementedError, before it writes anything, for a head that is too large for the card."""
    with on_device(q):
        problem = describe(q, k, v, options)
        require_fitting_head(problem, training=saved is not None)
        surveyed = survey(problem)
        if surveyed is not None:
            problem = problem._replace(key_mask=surveyed.seen_keys)
        stats = None
        if saved is not None:
            saved += [q.new_empty((*q.shape[:3], 2), dtype=torch.float32), surveyed]
            stats = split_stats(saved[0])
        outputs = (view(out), lse, stats)

        def launch(tiles: Tiles) -> None:
            programs = count_programs(problem, problem.heads, problem.queries, tiles.own)
            splits = _count_splits(problem, programs, tiles)
            partials = None
            if splits > 1:
                shape = (splits, q.shape[0] * problem.heads, problem.queries, problem.VALUE_WIDTH.value + 2)
                partials = view(q.new_empty(shape, dtype=torch.float32))
            attention_kernel[programs, splits](
                problem,
                *outputs,
                make_plan(problem, surveyed, tiles),
                partials,
                *describe_for_tma("forward", problem, tiles),
                **tiles.launch_options(),
            )
            if partials is not None:
                attention_merge_kernel[programs,](problem, *outputs, partials, splits, tiles.own)

        launch_fitting("forward", problem, launch)
