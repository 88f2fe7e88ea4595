"""Temperature, top-k, top-p and min-p sampling, exact and with no sort.

A row has one program, which passes over it several times from the L2 cache; integer arithmetic bounds it.
Logits map to integer keys of the same order, and weights to 64-bit fixed point, whose sums are exact in any
order. Top-k and top-p each come down to a `Cut`, found by trying three keys a pass: 8 passes for a half
precision row and 16 for float32.
"""

from typing import NamedTuple, Protocol

import triton
import triton.language as tl
from torch import Tensor

from fastlm_kernels.launch import Tile, in_float32_range, on_device, register_limit, tile_for
from fastlm_kernels.maths import INFINITY, LOG2_E, invert_temperature
from fastlm_kernels.rows import load_float, row_option

TILES = (Tile(1, 1024, 128), Tile(1, 4096, 512))
# Left to itself, ptxas may settle for 64 and spill.
REGISTERS = 128

# What `_amounts` measures a token by.
COUNT = tl.constexpr(0)
MASS = tl.constexpr(1)


class SamplingOptions(Protocol):
    temperature: float | Tensor
    top_k: int | Tensor
    top_p: float | Tensor
    min_p: float | Tensor
    seed: int | Tensor
    offset: int | Tensor


class Row(NamedTuple):
    """A token's weight is 2 ** ((logit - peak) * boost * rate), and its mass is its weight times `unit`."""

    logits: tl.tensor
    width: tl.tensor
    peak: tl.tensor
    boost: tl.tensor
    rate: tl.tensor
    unit: tl.tensor


class Cut(NamedTuple):
    """Keeps the keys above `key`, and its equals up to the id `last`, whose weights reach 2 ** `floor`."""

    key: tl.tensor
    last: tl.tensor
    floor: tl.tensor


@triton.jit
def _keys(logits):
    """Integers in the order of the logits, with one key for both zeros."""
    if logits.dtype == tl.float32:
        bits = logits.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
    else:
        bits = logits.to(tl.int16, bitcast=True).to(tl.int32)
        magnitude = bits & 0x7FFF
    return tl.where(bits < 0, -magnitude, magnitude)


@triton.jit
def _load(row, ids):
    """The tokens' keys and the base-2 logarithms of their weights. Past the row's end the logit is -inf."""
    logits = tl.load(row.logits + ids, mask=ids < row.width, other=-INFINITY)
    return _keys(logits), (logits.to(tl.float32) - row.peak) * row.boost * row.rate


@triton.jit
def _amounts(row, exponents, MEASURE: tl.constexpr):
    if MEASURE == MASS:
        amounts = (tl.exp2(exponents) * row.unit).to(tl.int64)
    else:
        amounts = tl.full(exponents.shape, 1, tl.int32)
    return amounts


@triton.jit
def _is_kept(cut, ids, keys, exponents):
    return ((keys > cut.key) | ((keys == cut.key) & (ids <= cut.last))) & (exponents >= cut.floor)


@triton.jit
def _selected(row, cut, ids, MEASURE: tl.constexpr, TIES: tl.constexpr):
    """The amounts of the tokens that the cut keeps, or with TIES of those that have its key; else 0."""
    keys, exponents = _load(row, ids)
    chosen = keys == cut.key if TIES else _is_kept(cut, ids, keys, exponents)
    return tl.where(chosen, _amounts(row, exponents, MEASURE), 0)


@triton.jit
def _kept_mass(row, cut, COLUMNS: tl.constexpr):
    masses = tl.zeros([COLUMNS], tl.int64)
    for start in range(0, row.width, COLUMNS):
        masses += _selected(row, cut, start + tl.arange(0, COLUMNS), MASS, False)
    return tl.sum(masses)


@triton.jit
def _first_beyond(row, cut, amount, MEASURE: tl.constexpr, TIES: tl.constexpr, COLUMNS: tl.constexpr):
    """The first id at which the running sum of `_selected` exceeds `amount`."""
    start = tl.full([], -COLUMNS, tl.int32)
    in_tile = tl.full([], 0, tl.int64)
    while (in_tile <= amount) & (start + COLUMNS < row.width):
        amount -= in_tile
        start += COLUMNS
        in_tile = tl.sum(_selected(row, cut, start + tl.arange(0, COLUMNS), MEASURE, TIES)).to(tl.int64)
    amounts = _selected(row, cut, start + tl.arange(0, COLUMNS), MEASURE, TIES)
    return start + tl.sum((tl.cumsum(amounts, 0) <= amount).to(tl.int32))


@triton.jit
def _find_cut(row, lowest_key, peak_key, target, MEASURE: tl.constexpr, COLUMNS: tl.constexpr):
    """The cut that keeps the fewest tokens whose amounts reach `target`. Those from `lowest_key` up must."""
    # The keys from `low` up reach the target. Those from `high` up come to `above`, which does not.
    low = lowest_key.to(tl.int64)
    high = peak_key.to(tl.int64) + 1
    above = tl.full([], 0, tl.int64)
    while high - low > 1:
        step = (high - low + 3) >> 2
        first = tl.minimum(low + step, high)
        second = tl.minimum(first + step, high)
        third = tl.minimum(second + step, high)
        firsts = tl.zeros([COLUMNS], tl.int64 if MEASURE == MASS else tl.int32)
        seconds = firsts
        thirds = firsts
        for start in range(0, row.width, COLUMNS):
            keys, exponents = _load(row, start + tl.arange(0, COLUMNS))
            amounts = _amounts(row, exponents, MEASURE)
            firsts += tl.where(keys >= first.to(tl.int32), amounts, 0)
            seconds += tl.where(keys >= second.to(tl.int32), amounts, 0)
            thirds += tl.where(keys >= third.to(tl.int32), amounts, 0)
        low, high, above = _narrow(low, high, above, first, tl.sum(firsts), target)
        low, high, above = _narrow(low, high, above, second, tl.sum(seconds), target)
        low, high, above = _narrow(low, high, above, third, tl.sum(thirds), target)
    key = low.to(tl.int32)
    return key, _first_beyond(row, Cut(key, row.width, -INFINITY), target - above - 1, MEASURE, True, COLUMNS)


@triton.jit
def _narrow(low, high, above, pivot, amount, target):
    reached = amount >= target
    is_new_high = ~reached & (pivot < high)
    return (
        tl.where(reached, pivot, low),
        tl.where(is_new_high, pivot, high),
        tl.where(is_new_high, amount, above),
    )


@triton.jit
def _peak(logits, width, COLUMNS: tl.constexpr):
    """The largest logit, or infinity if there is a NaN."""
    peaks = tl.full([COLUMNS], -INFINITY, tl.float32)
    for start in range(0, width, COLUMNS):
        ids = start + tl.arange(0, COLUMNS)
        values = load_float(logits + ids, ids < width, -INFINITY)
        peaks = tl.maximum(peaks, tl.where(values == values, values, INFINITY))
    return tl.max(peaks)


@triton.jit
def _random_share(seed, offset, index, whole):
    """floor(u * whole), for the row's uniform number u of 53 bits."""
    stream = 0 if seed.dtype.is_ptr() else index
    counter = row_option(offset, index).to(tl.int64)
    high, low, _, _ = tl.philox(
        row_option(seed, index).to(tl.int64),
        counter.to(tl.uint32),
        (counter >> 32).to(tl.uint32),
        tl.cast(stream, tl.uint32),
        tl.cast(0, tl.uint32),
    )
    fraction = (high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> 11 << 11
    return tl.umulhi(fraction, whole.to(tl.uint64)).to(tl.int64)


@triton.jit(do_not_specialize=["temperature", "top_k", "top_p", "min_p", "seed", "offset"])
def sampling_kernel(
    logits, out, temperature, top_k, top_p, min_p, seed, offset, unit, width, stride,
    DRAW: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Writes each row's token if DRAW, and otherwise its probabilities."""
    index = tl.program_id(0).to(tl.int64)
    logits += index * stride
    heat = row_option(temperature, index)
    count = row_option(top_k, index)
    share = row_option(top_p, index)
    ratio = row_option(min_p, index)
    peak = _peak(logits, width, COLUMNS)
    valid = (tl.abs(peak) < INFINITY) & (heat >= 0) & (count >= 1)
    valid &= (share > 0) & (share <= 1) & (ratio >= 0) & (ratio <= 1)

    greedy = (heat == 0) | (count == 1)
    boost, factor = invert_temperature(tl.where(greedy, 1.0, heat))
    last = tl.cast(width, tl.int32)
    row = Row(logits, width, peak, boost, factor * LOG2_E, unit)
    peak_key = _keys(peak.to(logits.dtype.element_ty))
    key = _keys(tl.full([], -INFINITY, logits.dtype.element_ty))
    if valid & (greedy | (count < width)):
        key, last = _find_cut(
            row, tl.where(greedy, peak_key, key), peak_key, tl.where(greedy, 1, count), COUNT, COLUMNS
        )
    if valid & ~greedy & (share < 1):
        mass = _kept_mass(row, Cut(key, last, -INFINITY), COLUMNS)
        target = tl.ceil(share.to(tl.float64) * mass.to(tl.float64)).to(tl.int64)
        key, last = _find_cut(row, key, peak_key, target, MASS, COLUMNS)
    cut = Cut(key, last, tl.log2(ratio))

    if DRAW:
        token = tl.where(valid, last, -1)
        if valid & ~greedy:
            drawn = _random_share(seed, offset, index, _kept_mass(row, cut, COLUMNS))
            token = _first_beyond(row, cut, drawn, MASS, False, COLUMNS)
        tl.store(out + index, token)
    else:
        scale = tl.div_rn(unit, _kept_mass(row, cut, COLUMNS).to(tl.float32))
        for start in range(0, width, COLUMNS):
            ids = start + tl.arange(0, COLUMNS)
            keys, exponents = _load(row, ids)
            probs = tl.where(_is_kept(cut, ids, keys, exponents), tl.exp2(exponents) * scale, 0.0)
            tl.store(out + index * width + ids, tl.where(valid, probs, float("nan")), mask=ids < width)


def _launch(logits: Tensor, out: Tensor, options: SamplingOptions, draw: bool) -> None:
    rows, width = logits.shape
    tile = tile_for(width, TILES)
    top_k = options.top_k if isinstance(options.top_k, Tensor) else min(options.top_k, width)
    randomness = (options.seed, options.offset) if draw else (0, 0)
    # The mass of the peak: as large as lets a row of nothing but peaks sum within 63 bits.
    unit = 2.0 ** (62 - width.bit_length())
    with on_device(logits):
        sampling_kernel[(rows,)](
            logits, out, in_float32_range(options.temperature), top_k, in_float32_range(options.top_p),
            in_float32_range(options.min_p), *randomness, unit, width, logits.stride(0), draw, tile.columns,
            num_warps=tile.warps, **register_limit(REGISTERS),
        )  # fmt: skip


def sample(logits: Tensor, tokens: Tensor, options: SamplingOptions) -> None:
    _launch(logits, tokens, options, draw=True)


def sampling_probs(logits: Tensor, probs: Tensor, options: SamplingOptions) -> None:
    _launch(logits, probs, options, draw=False)
