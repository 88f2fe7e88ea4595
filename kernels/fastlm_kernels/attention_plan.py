"""Which tiles a program visits, and which of them need masking.

A window decides that by arithmetic. A mask or a bias is first surveyed, once for the forward and the backward
pass, into a grid of cells that are hidden, partly visible or wholly visible; each kernel then gets lists of
its own tiles. The survey reads the mask once, so memory bandwidth bounds it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.attention_problem import Problem, View, view
from fastlm_kernels.attention_tables import Tiles
from fastlm_kernels.attention_tiles import Sequence, address, keys_present, load_scores, window_margin
from fastlm_kernels.launch import ceil_div
from fastlm_kernels.maths import INFINITY

CELL = tl.constexpr(64)
HIDDEN = tl.constexpr(0)
PARTIAL = tl.constexpr(1)
WHOLE = tl.constexpr(2)
HEADER = tl.constexpr(4)  # a plan's row holds a Walk's four numbers, and then its list
PLAN_CHUNK = tl.constexpr(64)


class Survey(NamedTuple):
    cells: Tensor  # int8 [B or 1, H or 1, query cells or 1, key cells]
    seen_keys: View | None  # takes the key mask's place: the keys that any query sees


class Walk(NamedTuple):
    """The tiles that a program sees, in order: masked ones, one run of whole ones, and masked ones again.

    Whole tiles outside that run count as masked. Loads of a run can be issued far ahead, and those of a list
    cannot.
    """

    begin: Any  # the first tile or, with a plan, the list of all
    count: Any
    before_run: Any
    run_begin: Any
    run_length: Any


@triton.jit
def window_walk(problem, sequence, first, OWN: tl.constexpr, STEP: tl.constexpr, OF_KEYS: tl.constexpr):
    """The walk of the program that owns the OWN queries (or keys) from `first` on."""
    own_length = sequence.keys if OF_KEYS else sequence.queries
    length = sequence.queries if OF_KEYS else sequence.keys
    first_position = first + length - own_length
    last_position = tl.minimum(first + OWN, own_length) - 1 + length - own_length
    seen_from, seen_to, whole_from, whole_to = 0, length, 0, length
    if (problem.right if OF_KEYS else problem.left) is not None:
        before = problem.right if OF_KEYS else problem.left
        seen_from = tl.maximum(first_position - before, 0)
        whole_from = tl.maximum(last_position - before, 0)
    if (problem.left if OF_KEYS else problem.right) is not None:
        after = problem.left if OF_KEYS else problem.right
        seen_to = tl.minimum(last_position + after + 1, length)
        whole_to = tl.minimum(tl.maximum(first_position + after + 1, 0), length)
    begin = seen_from // STEP
    end = tl.where((seen_to > seen_from) & (first < own_length), (seen_to + STEP - 1) // STEP, begin)
    run_begin = tl.minimum((whole_from + STEP - 1) // STEP, end)
    run_length = tl.maximum(tl.minimum(whole_to // STEP, end) - run_begin, 0)
    return Walk(begin, end - begin, run_begin - begin, run_begin, run_length)


@triton.jit
def start_walk(
    problem, plan, sequence, head, first, OWN: tl.constexpr, STEP: tl.constexpr, OF_KEYS: tl.constexpr
):
    if plan is None:
        walk = window_walk(problem, sequence, first, OWN, STEP, OF_KEYS)
    else:
        row = address(plan, sequence.batch, head, first // OWN, 0)
        walk = Walk(row + HEADER, tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3))
    return walk


@triton.jit
def mask_all_if(walk, condition):
    return Walk(
        walk.begin, walk.count, walk.before_run, walk.run_begin, tl.where(condition, 0, walk.run_length)
    )


@triton.jit
def count_tiles(walk, MASKED: tl.constexpr):
    return walk.count - walk.run_length if MASKED else walk.run_length


@triton.jit
def tile_start(plan, walk, index, STEP: tl.constexpr, MASKED: tl.constexpr):
    """The first row of the walk's whole, or masked, tile number `index`."""
    if MASKED:
        tile = walk.begin + tl.where(index < walk.before_run, index, index + walk.run_length)
        if plan is not None:
            tile = tl.load(tile)
    else:
        tile = walk.run_begin + index
    return tile * STEP


@triton.jit
def place(index, shape):
    """An index into a 4-D shape, as batch, head, row and column."""
    index = tl.cast(index, tl.int32)
    head = index // shape[3] // shape[2]
    return head // shape[1], head % shape[1], index // shape[3] % shape[2], index % shape[3]


@triton.jit
def _survey_kernel(
    problem, cells, seen_keys, heads, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """A program surveys COLUMNS cells side by side. ROWS is 1 if every query has the same mask."""
    batch, head, row, column = place(tl.program_id(0), (0, heads, rows, (columns + COLUMNS - 1) // COLUMNS))
    sequence = Sequence(batch, batch.to(tl.int64), 0, 0, problem.queries, problem.keys)
    queries = (row * CELL + tl.arange(0, ROWS))[:, None]
    keys = column * COLUMNS * CELL + tl.arange(0, COLUMNS * CELL)
    visible = keys_present(problem, sequence, head, keys)[None, :] & (queries < problem.queries)
    if problem.mask is not None:
        visible &= load_scores(problem.mask, sequence, head, queries, keys[None, :], 0) != 0
    if problem.bias is not None:
        visible &= (
            load_scores(problem.bias, sequence, head, queries, keys[None, :], 0.0).to(tl.float32) != -INFINITY
        )
    if ROWS > 1:
        visible &= window_margin(problem, sequence, queries, keys[None, :]) >= 0

    viewers = tl.sum(visible.to(tl.int32), 0)
    if seen_keys is not None:
        # Programs race here, but all store the same value.
        tl.store(address(seen_keys, sequence.batch, head, 0, keys), 1, mask=viewers > 0)
    counts = tl.sum(viewers.reshape(COLUMNS, CELL), 1)
    places = column * COLUMNS + tl.arange(0, COLUMNS)
    area = tl.minimum(problem.queries - row * CELL, ROWS) * tl.minimum(problem.keys - places * CELL, CELL)
    kinds = tl.where(counts == 0, HIDDEN, tl.where(counts == area, WHOLE, PARTIAL))
    tl.store(address(cells, sequence.batch, head, row, places), kinds.to(tl.int8), mask=places < columns)


def survey(problem: Problem) -> Survey | None:
    """None if the window alone decides what is visible."""
    masks = [mask for mask in (problem.mask, problem.key_mask, problem.bias) if mask is not None]
    if not masks or not problem.keys:
        return None
    batch = problem.sequences if any(mask.batch for mask in masks) else 1
    heads = problem.heads if any(mask.head for mask in masks) else 1
    by_query = any(mask.row for mask in masks)
    rows = ceil_div(problem.queries, CELL.value) if by_query else 1
    columns = ceil_div(problem.keys, CELL.value)
    cells = problem.q.data.new_empty((batch, heads, rows, columns), dtype=torch.int8)
    seen_keys = None
    if problem.mask is not None or problem.bias is not None:
        seen_keys = view(cells.new_zeros((batch, heads, 1, problem.keys)))
    height, width = (CELL.value, 2) if by_query else (1, 16)
    grid = (batch * heads * rows * ceil_div(columns, width),)
    _survey_kernel[grid](problem, view(cells), seen_keys, heads, rows, columns, height, width)
    return Survey(cells, seen_keys or problem.key_mask)


@triton.jit
def _plan_kernel(
    problem, cells, plan, heads, tiles, OWN: tl.constexpr, STEP: tl.constexpr, OF_KEYS: tl.constexpr
):
    """A program lists the tiles of one walk, and finds the longest run of whole ones."""
    batch, head, tile, _ = place(tl.program_id(0), (0, heads, tiles, 1))
    sequence = Sequence(batch, batch.to(tl.int64), 0, 0, problem.queries, problem.keys)
    walk = window_walk(problem, sequence, tile * OWN, OWN, STEP, OF_KEYS)
    own_length = problem.keys if OF_KEYS else problem.queries
    length = problem.queries if OF_KEYS else problem.keys
    entries = address(plan, sequence.batch, head, tile, 0)
    end = walk.begin + walk.count
    count, before_run, run_begin, run_length = 0, 0, 0, 0
    last_break = walk.begin - 1
    for first in range(walk.begin, end, PLAN_CHUNK):
        steps = first + tl.arange(0, PLAN_CHUNK)
        seen = steps < 0
        whole = (steps >= walk.run_begin) & (steps < walk.run_begin + walk.run_length)
        for own_offset in tl.static_range(0, OWN, CELL):
            for offset in tl.static_range(0, STEP, CELL):
                own_cell = tl.minimum(tile * OWN + own_offset, own_length - 1) // CELL
                other_cells = tl.minimum(steps * STEP + offset, length - 1) // CELL
                if OF_KEYS:
                    kinds = tl.load(address(cells, sequence.batch, head, other_cells, own_cell))
                else:
                    kinds = tl.load(address(cells, sequence.batch, head, own_cell, other_cells))
                seen |= kinds != HIDDEN
                whole &= kinds == WHOLE
        seen &= steps < end
        through = count + tl.cumsum(seen.to(tl.int32))
        tl.store(entries + HEADER + through - 1, steps, mask=seen)
        count = tl.max(through)

        # For each tile, the last one up to it that is not whole.
        breaks = tl.max(
            tl.where(~whole[None, :] & (steps[None, :] <= steps[:, None]), steps[None, :], last_break), 1
        )
        last_break = tl.max(breaks)
        longest = tl.max(steps - breaks)
        if longest > run_length:
            run_length = longest
            run_begin = tl.max(tl.where(steps - breaks == longest, breaks + 1, 0))
            before_run = tl.max(tl.where(steps - breaks == longest, through - longest, 0))
    tl.store(entries, count)
    tl.store(entries + 1, before_run)
    tl.store(entries + 2, run_begin)
    tl.store(entries + 3, run_length)


def make_plan(problem: Problem, surveyed: Survey | None, tiles: Tiles, of_keys: bool = False) -> View | None:
    if surveyed is None:
        return None
    batch, heads = surveyed.cells.shape[:2]
    own_length, length = (problem.keys, problem.queries) if of_keys else (problem.queries, problem.keys)
    count = ceil_div(own_length, tiles.own)
    shape = (batch, heads, count, HEADER.value + ceil_div(length, tiles.step))
    plan = view(surveyed.cells.new_empty(shape, dtype=torch.int32))
    _plan_kernel[batch * heads * count,](
        problem, view(surveyed.cells), plan, heads, count, tiles.own, tiles.step, of_keys
    )
    return plan
