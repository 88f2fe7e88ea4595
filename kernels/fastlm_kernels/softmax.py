"""Softmax and log-softmax with a temperature, forward and backward.

Memory bounds all four kernels. Rows that fit a tile are read once and stay in registers. A wider row has a
program to itself, which reads it twice, the second time from its end, where the L2 cache is warmest.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, ceil_div, in_float32_range, on_device, tile_for
from fastlm_kernels.maths import INFINITY, LOG2_E, invert_temperature
from fastlm_kernels.rows import (
    body_offset,
    load_float,
    row_option,
    scan_logits,
    split_row,
    tile_rows,
    vector_size,
)

# The last tile of each fills a processor, so that few wide rows compete for the L2 cache.
FORWARD_TILES = (
    Tile(1, 2048, 128),
    Tile(1, 4096, 128),
    Tile(1, 8192, 256),
    Tile(1, 16384, 512),
    Tile(1, 32768, 1024),
)
BACKWARD_TILES = (Tile(1, 2048, 128), Tile(1, 4096, 256), Tile(1, 8192, 256), Tile(1, 16384, 512))


@triton.jit
def _exponentials(shifted, boost, factor):
    return tl.exp2(shifted * boost * (factor * LOG2_E))


@triton.jit
def _normalize(shifted, total, boost, factor, LOG: tl.constexpr):
    """The result, from x - peak and the row's sum of exponentials."""
    if LOG:
        result = shifted * boost * factor - tl.log(total)
    else:
        result = _exponentials(shifted, boost, factor) * tl.div_rn(1.0, total)
    return result


@triton.jit(do_not_specialize=["rows"])
def softmax_kernel(
    x, out, temperature, rows, width, x_stride, LOG: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tile_rows(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    values = load_float(x + row * x_stride + column, inside, -INFINITY)
    boost, factor = invert_temperature(row_option(temperature, tl.minimum(row, rows - 1)))
    shifted = values - tl.max(values, 1, keep_dims=True)
    total = tl.sum(_exponentials(shifted, boost, factor), 1, keep_dims=True)
    tl.store(out + row * width + column, _normalize(shifted, total, boost, factor, LOG), mask=inside)


@triton.jit
def wide_softmax_kernel(
    x, out, temperature, width, x_stride, LOG: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    boost, factor = invert_temperature(row_option(temperature, row))
    peak, total, _ = scan_logits(x, row * x_stride, width, boost, factor, 0.0, COLUMNS, VECTOR)

    _, body, edge = split_row(row * x_stride, width, VECTOR)
    shifted_edge = load_float(x + row * x_stride + edge, edge < width) - peak
    tl.store(out + row * width + edge, _normalize(shifted_edge, total, boost, factor, LOG), mask=edge < width)
    x += body_offset(row * x_stride, VECTOR)
    out += body_offset(row * width, VECTOR)
    tiles = tl.cdiv(body, COLUMNS)
    for step in range(tiles):
        column = (tiles - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)
        shifted = load_float(x + column, column < body) - peak
        result = _normalize(shifted, total, boost, factor, LOG)
        tl.store(out + column, result, mask=column < body, eviction_policy="evict_first")


@triton.jit
def _load_pair(out, grad_out, inside, LOG: tl.constexpr):
    """The results, their gradients, and the terms of the one sum that a row's gradient needs."""
    results = load_float(out, inside)
    grads = load_float(grad_out, inside)
    return results, grads, grads if LOG else grads * results


@triton.jit
def _gradient(results, grads, total, boost, factor, LOG: tl.constexpr):
    gradient = grads - tl.exp2(results * LOG2_E) * total if LOG else results * (grads - total)
    return gradient * boost * factor


@triton.jit(do_not_specialize=["rows"])
def softmax_backward_kernel(
    out, grad_out, grad_x, temperature, rows, width, out_stride, grad_stride,
    LOG: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    out += row * out_stride
    grad_out += row * grad_stride
    results, grads, terms = _load_pair(out + column, grad_out + column, inside, LOG)
    boost, factor = invert_temperature(row_option(temperature, tl.minimum(row, rows - 1)))
    total = tl.sum(terms, 1, keep_dims=True)
    tl.store(grad_x + row * width + column, _gradient(results, grads, total, boost, factor, LOG), mask=inside)


@triton.jit
def wide_softmax_backward_kernel(
    out, grad_out, grad_x, temperature, width, out_stride, grad_stride,
    LOG: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    boost, factor = invert_temperature(row_option(temperature, row))
    _, body, edge = split_row(row * width, width, VECTOR)
    edge_results, edge_grads, edge_terms = _load_pair(
        out + row * out_stride + edge, grad_out + row * grad_stride + edge, edge < width, LOG
    )
    out += body_offset(row * out_stride, VECTOR)
    grad_out += body_offset(row * grad_stride, VECTOR)
    tiles = tl.cdiv(body, COLUMNS)
    totals = tl.zeros([COLUMNS], tl.float32)
    for step in range(tiles):
        column = step * COLUMNS + tl.arange(0, COLUMNS)
        totals += _load_pair(out + column, grad_out + column, column < body, LOG)[2]
    total = tl.sum(totals) + tl.sum(edge_terms)

    edge_gradient = _gradient(edge_results, edge_grads, total, boost, factor, LOG)
    tl.store(grad_x + row * width + edge, edge_gradient, mask=edge < width)
    grad_x += body_offset(row * width, VECTOR)
    for step in range(tiles):
        column = (tiles - 1 - step) * COLUMNS + tl.arange(0, COLUMNS)
        results, grads, _terms = _load_pair(out + column, grad_out + column, column < body, LOG)
        gradient = _gradient(results, grads, total, boost, factor, LOG)
        tl.store(grad_x + column, gradient, mask=column < body, eviction_policy="evict_first")


def softmax(x: Tensor, out: Tensor, temperature: float | Tensor, log: bool) -> None:
    rows, width = x.shape
    tile = tile_for(width, FORWARD_TILES)
    operands = (x, out, in_float32_range(temperature))
    with on_device(x):
        if width <= tile.columns:
            softmax_kernel[(ceil_div(rows, tile.rows),)](
                *operands, rows, width, x.stride(0), log, tile.rows, tile.columns, num_warps=tile.warps
            )
        else:
            wide_softmax_kernel[(rows,)](
                *operands, width, x.stride(0), log, tile.columns, vector_size(x, out), num_warps=tile.warps
            )


def softmax_backward(
    out: Tensor, grad_out: Tensor, grad_x: Tensor, temperature: float | Tensor, log: bool
) -> None:
    rows, width = out.shape
    tile = tile_for(width, BACKWARD_TILES)
    operands = (out, grad_out, grad_x, in_float32_range(temperature))
    layout = (width, out.stride(0), grad_out.stride(0))
    with on_device(out):
        if width <= tile.columns:
            softmax_backward_kernel[(ceil_div(rows, tile.rows),)](
                *operands, rows, *layout, log, tile.rows, tile.columns, num_warps=tile.warps
            )
        else:
            wide_softmax_backward_kernel[(rows,)](
                *operands,
                *layout,
                log,
                tile.columns,
                vector_size(out, grad_out, grad_x),
                num_warps=tile.warps,
            )
