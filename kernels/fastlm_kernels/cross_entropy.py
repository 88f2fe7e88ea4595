"""Cross-entropy of rows of logits, forward and backward.

Memory bounds both kernels, which read each logit once and an ignored row not at all. Forward, a row has one
program, and leaves its peak and the logarithm of its sum of exponentials, kept apart so that a large peak
cannot round the other away. Backward is then elementwise, with a program for each tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, ceil_div, on_device, tile_for
from fastlm_kernels.maths import INFINITY, LOG2_E
from fastlm_kernels.rows import body_offset, load_float, scan_logits, split_row, vector_size

FORWARD_TILES = (Tile(1, 256, 32), Tile(1, 2048, 128), Tile(1, 8192, 256))
BACKWARD_TILES = (Tile(1, 256, 32), Tile(1, 4096, 128))


@triton.jit(do_not_specialize=["width", "stride", "ignore_index"])
def cross_entropy_kernel(
    logits, target, loss, stats, width, stride, ignore_index, smoothing,
    SMOOTH: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(target + row)
    counted = label != ignore_index
    known = counted & (label >= 0) & (label < width)
    chosen = load_float(logits + row * stride + label, known)
    # Logits are summed relative to one of their own, lest an offset common to all swamp their differences.
    origin = tl.where(tl.abs(chosen) < INFINITY, chosen, 0.0)
    peak, total, spread = scan_logits(
        logits, row * stride, tl.where(known, width, 0), 1.0, 1.0, origin, COLUMNS, VECTOR
    )
    log_total = tl.where(known & (total > 0), tl.log(total), float("nan"))
    gap = peak - chosen
    if SMOOTH:
        gap = (1 - smoothing) * gap + smoothing * (peak - origin - spread / width)
    tl.store(loss + row, tl.where(counted, gap + log_total, 0.0))
    tl.store(stats + 2 * row, peak)
    tl.store(stats + 2 * row + 1, log_total)


@triton.jit
def _store_gradient(logits, grad_logits, inside, is_label, counted, peak, log_total, grad, smoothing, width):
    values = load_float(logits, inside & counted)
    probs = tl.exp2((values - peak - log_total) * LOG2_E)
    wanted = tl.where(is_label, 1 - smoothing, 0.0) + smoothing / width
    tl.store(grad_logits, tl.where(counted, (probs - wanted) * grad, 0.0), mask=inside)


@triton.jit(do_not_specialize=["width", "stride", "grad_stride", "ignore_index"])
def cross_entropy_backward_kernel(
    logits, target, stats, grad_loss, grad_logits, width, stride, grad_stride, ignore_index, smoothing,
    COLUMNS: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    label = tl.load(target + row)
    counted = label != ignore_index
    peak = tl.load(stats + 2 * row)
    log_total = tl.load(stats + 2 * row + 1)
    grad = tl.load(grad_loss + row)
    lead, body, edge = split_row(row * stride, width, VECTOR)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)
    is_label = column == (label - lead).to(column.dtype)
    _store_gradient(
        logits + body_offset(row * stride, VECTOR) + column,
        grad_logits + body_offset(row * grad_stride, VECTOR) + column,
        column < body, is_label, counted, peak, log_total, grad, smoothing, width,
    )  # fmt: skip
    if tile == 0:
        _store_gradient(
            logits + row * stride + edge,
            grad_logits + row * grad_stride + edge,
            edge < width, edge == label, counted, peak, log_total, grad, smoothing, width,
        )  # fmt: skip


def cross_entropy(
    logits: Tensor, target: Tensor, loss: Tensor, stats: Tensor, ignore_index: int, smoothing: float
) -> None:
    rows, width = logits.shape
    tile = tile_for(width, FORWARD_TILES)
    with on_device(logits):
        cross_entropy_kernel[(rows,)](
            logits, target, loss, stats, width, logits.stride(0), ignore_index, float(smoothing),
            smoothing > 0, tile.columns, vector_size(logits), num_warps=tile.warps,
        )  # fmt: skip


def cross_entropy_backward(
    logits: Tensor,
    target: Tensor,
    stats: Tensor,
    grad_loss: Tensor,
    grad_logits: Tensor,
    ignore_index: int,
    smoothing: float,
) -> None:
    rows, width = logits.shape
    tile = tile_for(width, BACKWARD_TILES)
    with on_device(logits):
        cross_entropy_backward_kernel[(rows * ceil_div(width, tile.columns),)](
            logits, target, stats, grad_loss, grad_logits, width, logits.stride(0), grad_logits.stride(0),
            ignore_index, float(smoothing), tile.columns, vector_size(logits, grad_logits),
            num_warps=tile.warps,
        )  # fmt: skip
