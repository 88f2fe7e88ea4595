"""How kernels address rows: short ones several to a tile, and wide ones in aligned pieces."""

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.maths import INFINITY, LARGEST, LOG2_E


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr):
    """The indices of a tile's rows as a column, in 64 bits so that offsets may pass 2**31."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def load_float(pointers, mask, other: tl.constexpr = 0.0):
    return tl.load(pointers, mask=mask, other=other).to(tl.float32)


@triton.jit
def row_option(option, row):
    """This row's value of an option that is one number or a tensor [rows]."""
    value = option  # The interpreter makes a tensor of a float only when it is assigned.
    if value.dtype.is_ptr():
        value = tl.load(option + row)
    return value


def vector_size(*tensors: Tensor) -> int:
    """The VECTOR for `split_row`: 16 bytes' worth, if every row is equally misaligned in all the tensors."""
    vector = 16 // tensors[0].element_size()
    return vector if len({tensor.stride(0) % vector for tensor in tensors}) == 1 else 1


@triton.jit
def split_row(offset, width, VECTOR: tl.constexpr):
    """Cuts the row at `offset` into a body of whole aligned vectors and an edge: the few columns around it.

    Triton loads 128 bits only where it can prove alignment, which a vocabulary of 50,257 would deny it.
    Returns the body's first column, its length, and the edge's columns, of which those below `width` exist.
    """
    lead = tl.minimum((-offset & (VECTOR - 1)).to(tl.int32), width)
    body = (width - lead) // VECTOR * VECTOR
    slot = tl.arange(0, 16)
    return lead, body, tl.where(slot < lead, slot, slot + body)


@triton.jit
def body_offset(offset, VECTOR: tl.constexpr):
    """Where the body of the row at `offset` starts, in a form that shows the compiler its alignment."""
    return (offset + (VECTOR - 1)) // VECTOR * VECTOR


@triton.jit
def scan_logits(x, offset, width, boost, factor, origin, COLUMNS: tl.constexpr, VECTOR: tl.constexpr):
    """One pass over a row: its peak, the sum of exp((x - peak) * boost * factor), and the sum of x - origin.

    Each vector's lane keeps a running peak of its own, so threads meet only at the end. The last sum costs
    nothing if it goes unused.
    """
    _, body, edge = split_row(offset, width, VECTOR)
    rate = factor * LOG2_E
    lanes: tl.constexpr = COLUMNS // VECTOR
    within = tl.arange(0, lanes)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    # A finite first peak spares a lane of nothing but -inf the NaN of -inf + inf.
    peaks = tl.full([lanes], -LARGEST, tl.float32)
    totals = tl.zeros([lanes], tl.float32)
    sums = tl.zeros([lanes], tl.float32)
    for start in range(0, body, COLUMNS):
        inside = start + within < body
        values = load_float(x + body_offset(offset, VECTOR) + start + within, inside, -INFINITY)
        new_peaks = tl.maximum(peaks, tl.max(values, 1))
        totals *= tl.exp2((peaks - new_peaks) * boost * rate)
        totals += tl.sum(tl.exp2((values - new_peaks[:, None]) * boost * rate), 1)
        sums += tl.sum(tl.where(inside, values - origin, 0.0), 1)
        peaks = new_peaks
    edge_values = load_float(x + offset + edge, edge < width, -INFINITY)
    peak = tl.maximum(tl.max(peaks), tl.max(edge_values))
    total = tl.sum(totals * tl.exp2((peaks - peak) * boost * rate))
    total += tl.sum(tl.exp2((edge_values - peak) * boost * rate))
    return peak, total, tl.sum(sums) + tl.sum(tl.where(edge < width, edge_values - origin, 0.0))
