"""Rotary position embedding; with the sines negated, its backward pass.

Memory bounds it. A row is one head of one token, and a program takes consecutive rows with the head varying
fastest, so that they share their cosines and sines in the L1 cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, ceil_div, on_device, tile_for
from fastlm_kernels.rows import load_float, tile_rows

# Columns count pairs.
TILES = (Tile(8, 128, 128),)


@triton.jit
def locate_rows(tile, batches, heads, length, ROWS: tl.constexpr):
    """The (batch, head, token) of each row of a tile of a [B,H,L,D] tensor, and whether the row exists."""
    row = tile_rows(tile, ROWS)
    batch = row // heads // length
    return batch, row % heads, row // heads % length, batch < batches


@triton.jit
def row_pointers(x, strides, batch, head, token):
    return x + batch * strides[0] + head * strides[1] + token * strides[2]


@triton.jit
def copy_rows(source, target, readable, writable, first, size, COLUMNS: tl.constexpr):
    """Copies the columns from `first` to `size`. A row that is not readable counts as zeros."""
    for start in range(first, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(source + column, mask=readable & (column < size), other=0.0)
        tl.store(target + column, values, mask=writable & (column < size))


@triton.jit
def rotate_rows(
    source,
    target,
    cos,
    sin,
    sign,
    readable,
    writable,
    pairs,
    size,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
):
    """Like `copy_rows`, but rotates the first `pairs` pairs. `sign` multiplies the sines."""
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)[None, :]
        cosines = load_float(cos + pair, readable & (pair < pairs))
        sines = load_float(sin + pair, readable & (pair < pairs)) * sign
        if INTERLEAVED:
            column = 2 * start + tl.arange(0, 2 * PAIRS)[None, :]
            values = load_float(source + column, readable & (column < 2 * pairs))
            real, imaginary = tl.split(tl.reshape(values, [source.shape[0], PAIRS, 2]))
        else:
            real = load_float(source + pair, readable & (pair < pairs))
            imaginary = load_float(source + pairs + pair, readable & (pair < pairs))
        new_real = real * cosines - imaginary * sines
        new_imaginary = imaginary * cosines + real * sines
        if INTERLEAVED:
            tl.store(
                target + column, tl.interleave(new_real, new_imaginary), mask=writable & (column < 2 * pairs)
            )
        else:
            tl.store(target + pair, new_real, mask=writable & (pair < pairs))
            tl.store(target + pairs + pair, new_imaginary, mask=writable & (pair < pairs))
    copy_rows(source, target, readable, writable, 2 * pairs, size, PAIRS)


@triton.jit(do_not_specialize=["batches", "heads", "length", "batch_angle_rows"])
def rotary_kernel(
    x, out, cos, sin, sign, x_strides, out_strides, batches, heads, length, batch_angle_rows, pairs, size,
    INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    batch, head, token, exists = locate_rows(tl.program_id(0), batches, heads, length, ROWS)
    source = row_pointers(x, x_strides, batch, head, token)
    target = row_pointers(out, out_strides, batch, head, token)
    angles = (batch * batch_angle_rows + token) * pairs
    rotate_rows(
        source, target, cos + angles, sin + angles, sign, exists, exists, pairs, size, INTERLEAVED, PAIRS
    )


def rotary(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, interleaved: bool, inverse: bool) -> None:
    batches, heads, length, size = x.shape
    pairs = cos.shape[2]
    tile = tile_for(pairs, TILES)
    batch_angle_rows = length if cos.shape[0] > 1 else 0
    with on_device(x):
        rotary_kernel[(ceil_div(batches * heads * length, tile.rows),)](
            x, out, cos, sin, -1.0 if inverse else 1.0, x.stride()[:3], out.stride()[:3],
            batches, heads, length, batch_angle_rows, pairs, size, interleaved, tile.rows, tile.columns,
            num_warps=tile.warps,
        )  # fmt: skip
