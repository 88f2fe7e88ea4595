"""Layer norm and RMS norm with the residual add, forward and backward.

Memory bounds them. Rows that fit a tile are read once and stay in registers; a wider row is read again for
each of its sums. Backward, a few programs for each processor take the rows in turn and keep the parameters'
gradients in registers; a second kernel adds those up in a fixed order, so the result is repeatable.
"""

from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, card, ceil_div, on_device, register_limit, tile_for
from fastlm_kernels.rows import load_float, tile_rows

FORWARD_TILES = (Tile(1, 2048, 128), Tile(1, 4096, 256), Tile(1, 8192, 256), Tile(1, 16384, 512))
BACKWARD_TILES = (Tile(1, 2048, 128), Tile(1, 4096, 256), Tile(1, 8192, 512))
# For rows too wide for the tables above.
WIDE_TILE = Tile(1, 4096, 256)
PARTIAL_SUM_TILE = Tile(128, 32, 256)
FEW_PARTIALS_TILE = Tile(4, 1024, 256)
REGISTERS_PER_PROCESSOR = 65536
# All backward programs must be resident at once, or the last would run alone.
BACKWARD_THREADS_PER_PROCESSOR = 512
# The most tiles that a backward program fetches ahead, into shared memory.
PREFETCHED_TILES = 2


class NormOptions(Protocol):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool


@triton.jit
def _mean(values, width):
    return tl.div_rn(tl.sum(values, 1, keep_dims=True), tl.cast(width, tl.float32))


@triton.jit
def _load_total(x, residual, column, inside):
    """What is normalised: x, or x + residual rounded to the residual's dtype."""
    values = load_float(x + column, inside)
    if residual is not None:
        values += load_float(residual + column, inside)
        values = values.to(residual.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _standardize(values, inside, width, eps, CENTER: tl.constexpr, PRECISE: tl.constexpr):
    """Whole rows at unit variance, and the factor that brought each there."""
    if CENTER:
        values = tl.where(inside, values - _mean(values, width), 0.0)
        if PRECISE:
            # Far from 0 the mean itself is rounded, by enough to show in float32. What it missed is small.
            values = tl.where(inside, values - _mean(values, width), 0.0)
    scale = tl.rsqrt(_mean(values * values, width) + eps)
    return values * scale, scale


@triton.jit
def _wide_moments(x, residual, width, eps, CENTER: tl.constexpr, COLUMNS: tl.constexpr):
    """The terms of `_standardize` for a wide row: its result is (values - mean - missed) * scale."""
    within = tl.arange(0, COLUMNS)[None, :]
    mean = tl.zeros([1, 1], tl.float32)
    if CENTER:
        totals = tl.zeros([1, COLUMNS], tl.float32)
        for start in range(0, width, COLUMNS):
            totals += _load_total(x, residual, start + within, start + within < width)
        mean = _mean(totals, width)
    deviations = tl.zeros([1, COLUMNS], tl.float32)
    squares = tl.zeros([1, COLUMNS], tl.float32)
    for start in range(0, width, COLUMNS):
        inside = start + within < width
        values = tl.where(inside, _load_total(x, residual, start + within, inside) - mean, 0.0)
        deviations += values
        squares += values * values
    missed = _mean(deviations, width) if CENTER else mean
    return mean, missed, tl.rsqrt(tl.abs(_mean(squares, width) - missed * missed) + eps)


@triton.jit
def _affine(values, weight, bias, column, width):
    if weight is not None:
        values *= load_float(weight + column, column < width)
    if bias is not None:
        values += load_float(bias + column, column < width)
    return values


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x, residual, out, total, weight, bias, eps, width, x_stride, residual_stride, rows,
    CENTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    if residual is not None:
        residual += row * residual_stride
    values = _load_total(x + row * x_stride, residual, column, inside)
    if residual is not None:
        tl.store(total + row * width + column, values, mask=inside)
    normed, _ = _standardize(values, inside, width, eps, CENTER, out.dtype.element_ty == tl.float32)
    tl.store(out + row * width + column, _affine(normed, weight, bias, column, width), mask=inside)


@triton.jit
def wide_norm_kernel(
    x, residual, out, total, weight, bias, eps, width, x_stride, residual_stride,
    CENTER: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    if residual is not None:
        residual += row * residual_stride
    mean, missed, scale = _wide_moments(x, residual, width, eps, CENTER, COLUMNS)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load_total(x, residual, column, column < width)
        if residual is not None:
            tl.store(total + row * width + column, values, mask=column < width)
        normed = (values - mean - missed) * scale
        tl.store(
            out + row * width + column, _affine(normed, weight, bias, column, width), mask=column < width
        )


@triton.jit
def norm_row_sums_kernel(
    total, grad_out, weight, sums, eps, width, total_stride, grad_stride,
    CENTER: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """For each wide row, the five numbers that the backward kernel cannot find from one tile of it."""
    row = tl.program_id(0).to(tl.int64)
    total += row * total_stride
    mean, missed, scale = _wide_moments(total, None, width, eps, CENTER, COLUMNS)
    products = tl.zeros([1, COLUMNS], tl.float32)
    grads = tl.zeros([1, COLUMNS], tl.float32)
    for start in range(0, width, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        normed = (load_float(total + column, column < width) - mean - missed) * scale
        grad = _affine(
            load_float(grad_out + row * grad_stride + column, column < width), weight, None, column, width
        )
        products += tl.where(column < width, grad * normed, 0.0)
        grads += grad
    sums += tile_rows(row, 1) * 5
    tl.store(sums, mean)
    tl.store(sums + 1, missed)
    tl.store(sums + 2, scale)
    tl.store(sums + 3, _mean(products, width))
    tl.store(sums + 4, _mean(grads, width))


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    total, grad_out, grad_total, grad_input, weight, weight_partials, bias_partials, row_sums, eps,
    rows, width, total_stride, grad_stride, grad_total_stride,
    CENTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles across a row, groups of rows). With more than one tile, `row_sums` is given."""
    group = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weights = _affine(tl.full([1, COLUMNS], 1.0, tl.float32), weight, None, column, width)
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), tl.num_programs(1), num_stages=STAGES):
        row = tile_rows(tile, ROWS)
        inside = (row < rows) & (column < width)
        values = load_float(total + row * total_stride + column, inside)
        incoming = load_float(grad_out + row * grad_stride + column, inside)
        grad = incoming * weights
        if row_sums is None:
            # Rows past the end get an eps of 1: with none, their zeros would turn to NaN in `grad_weight`.
            row_eps = tl.where(row < rows, eps, 1.0)
            normed, scale = _standardize(
                values, inside, width, row_eps, CENTER, total.dtype.element_ty == tl.float32
            )
            mean_product = _mean(grad * normed, width)
            mean_grad = _mean(grad, width)
        else:
            sums = row_sums + row * 5
            scale = load_float(sums + 2, row < rows)
            normed = (values - load_float(sums, row < rows) - load_float(sums + 1, row < rows)) * scale
            mean_product = load_float(sums + 3, row < rows)
            mean_grad = load_float(sums + 4, row < rows)
        if CENTER:
            grad -= mean_grad
        grad = (grad - normed * mean_product) * scale
        if grad_total is not None:
            grad += load_float(grad_total + row * grad_total_stride + column, inside)
        tl.store(grad_input + row * width + column, grad, mask=inside)
        grad_weight += incoming * normed
        grad_bias += incoming
    partial = group.to(tl.int64) * width + column
    if weight_partials is not None:
        tl.store(weight_partials + partial, tl.sum(grad_weight, 0, keep_dims=True), mask=column < width)
    if bias_partials is not None:
        tl.store(bias_partials + partial, tl.sum(grad_bias, 0, keep_dims=True), mask=column < width)


@triton.jit
def _sum_partials(partials, gradient, groups, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(tl.cdiv(groups, ROWS)):
        group = tile_rows(tile, ROWS)
        totals += load_float(
            partials + group * width + column[None, :], (group < groups) & (column[None, :] < width)
        )
    tl.store(gradient + column, tl.sum(totals, 0), mask=column < width)


@triton.jit(do_not_specialize=["groups"])
def norm_parameter_gradients_kernel(
    weight_partials,
    bias_partials,
    grad_weight,
    grad_bias,
    groups,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    if grad_weight is not None:
        _sum_partials(weight_partials, grad_weight, groups, width, ROWS, COLUMNS)
    if grad_bias is not None:
        _sum_partials(bias_partials, grad_bias, groups, width, ROWS, COLUMNS)


def _row_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.stride(0)


def norm(x: Tensor, residual: Tensor | None, out: Tensor, total: Tensor | None, options: NormOptions) -> None:
    rows, width = x.shape
    tile = tile_for(width, FORWARD_TILES)
    operands = (x, residual, out, total, options.weight, options.bias, float(options.eps))
    layout = (width, x.stride(0), _row_stride(residual))
    with on_device(x):
        if width <= tile.columns:
            norm_kernel[(ceil_div(rows, tile.rows),)](
                *operands, *layout, rows, options.center, tile.rows, tile.columns, num_warps=tile.warps
            )
        else:
            wide_norm_kernel[(rows,)](
                *operands, *layout, options.center, WIDE_TILE.columns, num_warps=WIDE_TILE.warps
            )


def _stages(tile: Tile, programs_per_processor: int, *inputs: Tensor | None) -> int:
    """One more than the tiles fetched ahead."""
    elements = tile.rows * tile.columns
    tile_bytes = elements * sum(x.element_size() for x in inputs if x is not None)
    # The compiler may also pass a float32 tile, and the sums, between threads through shared memory.
    room = max(card().shared_memory // programs_per_processor - 4 * elements - 1024, 0)
    return 1 + min(room // tile_bytes, PREFETCHED_TILES)


def norm_backward(
    total: Tensor,
    grad_out: Tensor,
    grad_total: Tensor | None,
    grad_input: Tensor,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    options: NormOptions,
) -> None:
    rows, width = total.shape
    tile = tile_for(width, BACKWARD_TILES)
    eps = float(options.eps)
    layout = (width, total.stride(0), grad_out.stride(0))
    with on_device(total):
        row_sums = None
        if width > tile.columns:
            tile = WIDE_TILE
            row_sums = total.new_empty((rows, 5), dtype=torch.float32)
            norm_row_sums_kernel[(rows,)](
                total, grad_out, options.weight, row_sums, eps, *layout, options.center, tile.columns,
                num_warps=tile.warps,
            )  # fmt: skip

        column_tiles = ceil_div(width, tile.columns)
        programs_per_processor = max(BACKWARD_THREADS_PER_PROCESSOR // tile.threads, 1)
        resident_groups = max(card().processors * programs_per_processor // column_tiles, 1)
        groups = min(resident_groups, ceil_div(rows, tile.rows))
        partials = [
            None if gradient is None else total.new_empty((groups, width), dtype=torch.float32)
            for gradient in (grad_weight, grad_bias)
        ]
        norm_backward_kernel[(column_tiles, groups)](
            total, grad_out, grad_total, grad_input, options.weight, *partials, row_sums, eps,
            rows, *layout, _row_stride(grad_total), options.center, tile.rows, tile.columns,
            _stages(tile, programs_per_processor, total, grad_out, grad_total), num_warps=tile.warps,
            **register_limit(REGISTERS_PER_PROCESSOR // BACKWARD_THREADS_PER_PROCESSOR),
        )  # fmt: skip

        if grad_weight is not None or grad_bias is not None:
            tile = FEW_PARTIALS_TILE if groups <= FEW_PARTIALS_TILE.rows else PARTIAL_SUM_TILE
            norm_parameter_gradients_kernel[(ceil_div(width, tile.columns),)](
                *partials,
                grad_weight,
                grad_bias,
                groups,
                width,
                tile.rows,
                tile.columns,
                num_warps=tile.warps,
            )
