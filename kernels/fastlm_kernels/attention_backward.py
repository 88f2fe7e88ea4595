"""Attention, backward: one kernel for the gradient of q, one for those of k and v, and one for the bias's.

Each recomputes the weights of the tiles that it walks over, and owns what it writes, so there are no atomics
and the result is the same from run to run. The tensor cores bound them.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.attention import split_stats
from fastlm_kernels.attention_plan import (
    CELL,
    HIDDEN,
    Survey,
    count_tiles,
    make_plan,
    mask_all_if,
    place,
    start_walk,
    survey,
    tile_start,
    window_walk,
)
from fastlm_kernels.attention_problem import Problem, count_programs, describe, rows_view, view
from fastlm_kernels.attention_tables import (
    Tiles,
    choose,
    describe_for_tma,
    launch_fitting,
    require_fitting_head,
)
from fastlm_kernels.attention_tiles import (
    Sequence,
    address,
    dropout_keeps,
    exponent_rate,
    keys_present,
    load_keys,
    load_rows,
    locate,
    row_offsets,
    score_tile,
    store_rows,
)
from fastlm_kernels.launch import ceil_div, on_device
from fastlm_kernels.maths import INFINITY

# Up to this, largest * rate + log_sum is within 1e-4, which half precision cannot see.
MERGE_LIMIT = tl.constexpr(1024.0)


class RowTerms(NamedTuple):
    """The forward pass's RowStats, and what the first kernel works out for the others."""

    largest: Tensor
    log_sum: Tensor
    delta: Tensor
    # Whole tiles take largest * rate + log_sum as one number, which frees registers that the keys' kernel is
    # short of (12% faster). A head whose scores are too large for that walks all its tiles as masked.
    merged: Tensor | None
    too_large: Tensor | None  # [sequences, H]


class QueryRows(NamedTuple):
    """What the backward pass knows of a tile of queries."""

    q: Any
    grad_out: Any
    largest: Any
    log_sum: Any
    merged: Any
    delta: Any


@triton.jit
def _load_term(term, offsets, inside, other, MASKED: tl.constexpr):
    return tl.load(term + offsets, mask=inside, other=other) if MASKED else tl.load(term + offsets)


@triton.jit
def _load_queries(
    problem, terms, descriptors, sequence, head, first, ROWS: tl.constexpr, MASKED: tl.constexpr
):
    """A row that sees no key is loaded as 0, so that NaN in padding stays out of the keys' gradients."""
    queries = first + tl.arange(0, ROWS)
    offsets = row_offsets(problem, sequence, head, queries)
    inside = queries < sequence.queries
    largest = _load_term(terms.largest, offsets, inside, INFINITY, MASKED)
    log_sum = _load_term(terms.log_sum, offsets, inside, 0.0, MASKED)
    delta = _load_term(terms.delta, offsets, inside, 0.0, MASKED)
    merged = log_sum if terms.merged is None or MASKED else tl.load(terms.merged + offsets)
    first += sequence.query_start
    q = load_rows(
        problem.q, descriptors[0], sequence.batch, head, first,
        largest != INFINITY if MASKED else None, ROWS, problem.KEY_SIZE, problem.KEY_WIDTH,
    )  # fmt: skip
    grad_out = load_rows(
        problem.grad_out, descriptors[1], sequence.batch, head, first,
        largest != INFINITY if MASKED else None, ROWS, problem.VALUE_SIZE, problem.VALUE_WIDTH,
    )  # fmt: skip
    return QueryRows(q, grad_out, largest, log_sum, merged, delta)


@triton.jit
def _load_keys_and_values(problem, descriptors, sequence, key_head, first, present, ROWS: tl.constexpr):
    k = load_keys(
        problem, problem.k, descriptors[0], sequence, key_head, first,
        present, ROWS, problem.KEY_SIZE, problem.KEY_WIDTH,
    )  # fmt: skip
    v = load_keys(
        problem, problem.v, descriptors[1], sequence, key_head, first,
        present, ROWS, problem.VALUE_SIZE, problem.VALUE_WIDTH,
    )  # fmt: skip
    return k, v


@triton.jit
def _tile_gradients(
    problem, terms, sequence, head, rows, k, v, first_query, first_key, present,
    MASKED: tl.constexpr, QUERY_AXIS: tl.constexpr,
):  # fmt: skip
    """A tile's weights after dropout, its scores' gradients, and the softcap's derivative.

    The tile is [queries, keys] if QUERY_AXIS is 0, and its transpose if that is 1.
    """
    KEY_AXIS: tl.constexpr = 1 - QUERY_AXIS
    queries = tl.expand_dims(first_query + tl.arange(0, rows.q.shape[0]), KEY_AXIS)
    keys = tl.expand_dims(first_key + tl.arange(0, k.shape[0]), QUERY_AXIS)
    if QUERY_AXIS == 0:
        products = tl.dot(rows.q, k.T, input_precision=problem.PRECISION)
        grad_weights = tl.dot(rows.grad_out, v.T, input_precision=problem.PRECISION)
    else:
        products = tl.dot(k, rows.q.T, input_precision=problem.PRECISION)
        grad_weights = tl.dot(v, rows.grad_out.T, input_precision=problem.PRECISION)
    present = tl.expand_dims(present, QUERY_AXIS)
    scores, slope = score_tile(problem, sequence, head, products, queries, keys, present, MASKED)
    if terms.merged is None or MASKED:
        exponents = (scores - tl.expand_dims(rows.largest, KEY_AXIS)) * exponent_rate(problem)
        weights = tl.exp2(exponents - tl.expand_dims(rows.log_sum, KEY_AXIS))
    else:
        weights = tl.exp2(scores * exponent_rate(problem) - tl.expand_dims(rows.merged, KEY_AXIS))
    kept_weights = weights
    if problem.dropout is not None:
        keeps = dropout_keeps(problem, sequence, head, first_query, first_key, rows.q.shape[0], k.shape[0])
        boost = tl.where(keeps.T if QUERY_AXIS else keeps, problem.dropout.boost, 0.0)
        kept_weights = weights * boost
        grad_weights *= boost
    return kept_weights, weights * (grad_weights - tl.expand_dims(rows.delta, KEY_AXIS)), slope


@triton.jit
def attention_queries_kernel(
    problem,
    terms,
    out,
    grad_lse,
    grad_q,
    plan,
    k_descriptor,
    v_descriptor,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
):
    sequence, head, first_query = locate(problem, problem.heads, OWN, False)
    queries = first_query + tl.arange(0, OWN)
    inside = queries < sequence.queries
    rows = _load_queries(problem, terms, (None, None), sequence, head, first_query, OWN, True)
    first_row = sequence.query_start + first_query
    result = load_rows(
        out, None, sequence.batch, head, first_row, inside, OWN, problem.VALUE_SIZE, problem.VALUE_WIDTH
    )
    delta = tl.sum(result.to(tl.float32) * rows.grad_out.to(tl.float32), 1)
    offsets = row_offsets(problem, sequence, head, queries)
    if grad_lse is not None:
        delta -= tl.load(grad_lse + offsets, mask=inside, other=0.0)
    tl.store(terms.delta + offsets, delta, mask=inside)
    merged = rows.largest * exponent_rate(problem) + rows.log_sum
    rows = QueryRows(rows.q, rows.grad_out, rows.largest, rows.log_sum, merged, delta)

    walk = start_walk(problem, plan, sequence, head, first_query, OWN, STEP, False)
    if terms.merged is not None:
        tl.store(terms.merged + offsets, merged, mask=inside)
        too_large = tl.max(tl.where(rows.largest == INFINITY, 0.0, tl.abs(merged))) > MERGE_LIMIT
        tl.store(terms.too_large + sequence.index * problem.heads + head, 1, mask=too_large)
        walk = mask_all_if(walk, too_large)
    gradient = tl.zeros([OWN, problem.KEY_WIDTH], tl.float32)
    for MASKED in tl.static_range(2):
        for index in range(count_tiles(walk, MASKED)):
            first = tile_start(plan, walk, index, STEP, MASKED)
            present = keys_present(problem, sequence, head, first + tl.arange(0, STEP))
            k, v = _load_keys_and_values(
                problem, (k_descriptor, v_descriptor) if problem.NO_PADDING or not MASKED else (None, None),
                sequence, head // problem.group, first, present if MASKED else None, STEP,
            )  # fmt: skip
            _, grad_scores, slope = _tile_gradients(
                problem, terms, sequence, head, rows, k, v, first_query, first, present, MASKED, 0
            )
            gradient = tl.dot(
                (grad_scores * slope).to(k.dtype), k, gradient, input_precision=problem.PRECISION
            )
    gradient = tl.where(rows.largest[:, None] == INFINITY, 0.0, gradient * problem.scale)
    store_rows(
        grad_q, sequence.batch, head, first_row, sequence.queries - first_query, gradient, problem.KEY_SIZE
    )


@triton.jit
def attention_keys_kernel(
    problem, terms, grad_k, grad_v, plan, q_descriptor, grad_descriptor, OWN: tl.constexpr, STEP: tl.constexpr
):
    sequence, key_head, first_key = locate(problem, problem.heads // problem.group, OWN, True)
    keys = first_key + tl.arange(0, OWN)
    inside = keys < sequence.keys
    key_gradient = tl.zeros([OWN, problem.KEY_WIDTH], tl.float32)
    value_gradient = tl.zeros([OWN, problem.VALUE_WIDTH], tl.float32)
    # NaN in a key that nobody sees spoils only that key's own gradients, which are cleared at the end.
    k, v = _load_keys_and_values(problem, (None, None), sequence, key_head, first_key, inside, OWN)
    seen = tl.zeros([OWN], tl.int1)
    # What the compiler would hoist out of this loop and the masked one does not fit in the registers.
    for member in tl.range(problem.group, disable_licm=True):
        head = key_head * problem.group + member
        present = keys_present(problem, sequence, head, keys)
        seen |= present
        walk = start_walk(problem, plan, sequence, head, first_key, OWN, STEP, True)
        if terms.merged is not None:
            walk = mask_all_if(walk, tl.load(terms.too_large + sequence.index * problem.heads + head) != 0)
        for MASKED in tl.static_range(2):
            for index in tl.range(count_tiles(walk, MASKED), disable_licm=MASKED == 1):
                first = tile_start(plan, walk, index, STEP, MASKED)
                rows = _load_queries(
                    problem, terms,
                    (q_descriptor, grad_descriptor) if problem.NO_PADDING or not MASKED else (None, None),
                    sequence, head, first, STEP, MASKED,
                )  # fmt: skip
                weights, grad_scores, slope = _tile_gradients(
                    problem, terms, sequence, head, rows, k, v, first, first_key, present, MASKED, 1
                )
                value_gradient = tl.dot(
                    weights.to(v.dtype), rows.grad_out, value_gradient, input_precision=problem.PRECISION
                )
                key_gradient = tl.dot(
                    (grad_scores * slope).to(k.dtype), rows.q, key_gradient, input_precision=problem.PRECISION
                )
    if not problem.NO_PADDING:
        key_gradient = tl.where(seen[:, None], key_gradient, 0.0)
        value_gradient = tl.where(seen[:, None], value_gradient, 0.0)
    where = (sequence.batch, key_head, sequence.key_start + first_key, sequence.keys - first_key)
    store_rows(grad_k, *where, key_gradient * problem.scale, problem.KEY_SIZE)
    store_rows(grad_v, *where, value_gradient, problem.VALUE_SIZE)


@triton.jit
def attention_bias_kernel(
    problem, terms, cells, grad_bias, tiles, repeats,
    TILE: tl.constexpr, ONE_ROW: tl.constexpr, ONE_COLUMN: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of the bias, and sums over all that it is broadcast to.

    `tiles` counts the bias's tiles in its four dimensions, and `repeats` the tiles that each stands for.
    """
    own_batch, own_head, own_row, own_column = place(tl.program_id(0), tiles)
    gradient = tl.zeros([TILE, TILE], tl.float32)
    for repeat in range(repeats[0] * repeats[1] * repeats[2] * repeats[3]):
        batch, head, row, column = place(repeat, repeats)
        batch += own_batch
        head += own_head
        first_query = (own_row + row) * TILE
        first_key = (own_column + column) * TILE
        sequence = Sequence(batch, batch.to(tl.int64), 0, 0, problem.queries, problem.keys)
        walk = window_walk(problem, sequence, first_query, TILE, TILE, False)
        step = first_key // TILE - walk.begin
        kind = tl.load(address(cells, sequence.batch, head, first_query // CELL, first_key // CELL))
        if (kind != HIDDEN) & (step >= 0) & (step < walk.count):
            rows = _load_queries(problem, terms, (None, None), sequence, head, first_query, TILE, True)
            present = keys_present(problem, sequence, head, first_key + tl.arange(0, TILE))
            k, v = _load_keys_and_values(
                problem, (None, None), sequence, head // problem.group, first_key, present, TILE
            )
            gradient += _tile_gradients(
                problem, terms, sequence, head, rows, k, v, first_query, first_key, present, True, 0
            )[1]

    if ONE_ROW:
        gradient = tl.sum(gradient, 0, keep_dims=True)
    if ONE_COLUMN:
        gradient = tl.sum(gradient, 1, keep_dims=True)
    queries = own_row * TILE + tl.arange(0, gradient.shape[0])[:, None]
    keys = own_column * TILE + tl.arange(0, gradient.shape[1])[None, :]
    addresses = address(grad_bias, own_batch.to(tl.int64), own_head, queries, keys)
    inside = (queries < problem.queries) & (keys < problem.keys)
    tl.store(addresses, gradient.to(grad_bias.data.dtype.element_ty), mask=inside)


def _bias_gradient(problem: Problem, terms: RowTerms, surveyed: Survey, grad_bias: Tensor) -> None:
    fitting = choose("queries", problem)
    tile = min(fitting.own, fitting.step, CELL.value)
    whole = (problem.sequences, problem.heads, ceil_div(problem.queries, tile), ceil_div(problem.keys, tile))
    broadcast = [size == 1 for size in grad_bias.shape]
    tiles = tuple(1 if shared else count for shared, count in zip(broadcast, whole, strict=True))
    repeats = tuple(count if shared else 1 for shared, count in zip(broadcast, whole, strict=True))
    attention_bias_kernel[math.prod(tiles),](
        problem,
        terms,
        view(surveyed.cells),
        view(grad_bias),
        tiles,
        repeats,
        tile,
        *broadcast[2:],
        num_stages=1,
    )


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grads: tuple[Tensor, Tensor, Tensor, Tensor | None],
    delta: Tensor,
    options: Any,
    saved: list[Any],
) -> None:
    stats = split_stats(saved[0])
    grad_q, grad_k, grad_v, grad_bias = grads
    with on_device(q):
        problem = describe(q, k, v, options, grad_out)
        require_fitting_head(problem, training=True)
        surveyed: Any = saved[1] if len(saved) > 1 else survey(problem)
        if surveyed is not None:
            problem = problem._replace(key_mask=surveyed.seen_keys)
        merged = too_large = None
        if q.dtype != torch.float32:
            merged = torch.empty_like(delta)
            too_large = delta.new_zeros((problem.sequences, problem.heads), dtype=torch.int32)
        terms = RowTerms(stats.largest, stats.log_sum, delta, merged, too_large)

        def launch_queries(tiles: Tiles) -> None:
            attention_queries_kernel[count_programs(problem, problem.heads, problem.queries, tiles.own),](
                problem,
                terms,
                rows_view(out),
                grad_lse,
                view(grad_q),
                make_plan(problem, surveyed, tiles),
                *describe_for_tma("queries", problem, tiles),
                **tiles.launch_options(),
            )

        def launch_keys(tiles: Tiles) -> None:
            attention_keys_kernel[count_programs(problem, k.shape[1], problem.keys, tiles.own),](
                problem,
                terms,
                view(grad_k),
                view(grad_v),
                make_plan(problem, surveyed, tiles, of_keys=True),
                *describe_for_tma("keys", problem, tiles),
                **tiles.launch_options(),
            )

        launch_fitting("queries", problem, launch_queries)
        if problem.keys:
            launch_fitting("keys", problem, launch_keys)
            if grad_bias is not None:
                _bias_gradient(problem, terms, surveyed, grad_bias)
        elif grad_bias is not None:
            grad_bias.zero_()
