"""Sampling by a full sort, with masses in float64. SamplingOptions defines the random number."""

import math

import torch
from torch import Tensor

from fastlm.options import SamplingOptions
from fastlm.reference.philox import philox, split
from fastlm.reference.precision import accumulator, widest


def sampling_probs(logits: Tensor, options: SamplingOptions) -> Tensor:
    """[rows,V] in float32 (float64 for float64 logits); NaN in a row that cannot be sampled."""
    masses, valid = _kept_masses(logits, options)
    probs = masses / masses.sum(1, keepdim=True)
    return probs.masked_fill(~valid, math.nan).to(accumulator(logits))


def sample(logits: Tensor, options: SamplingOptions) -> Tensor:
    """int64 [rows]; -1 for a row that cannot be sampled."""
    masses, valid = _kept_masses(logits.detach(), options)
    cumulative = masses.cumsum(1)
    passed = cumulative > uniform(logits, options) * cumulative[:, -1:]
    # Rounding must not let the draw fall on a token without mass, or beyond the last that has some.
    ids = torch.arange(logits.shape[1], device=logits.device)
    last = torch.where(masses > 0, ids, 0).amax(1, keepdim=True)
    tokens = torch.where(passed & (masses > 0), ids, last).amin(1, keepdim=True)
    return tokens.masked_fill(~valid, -1).squeeze(1)


def uniform(logits: Tensor, options: SamplingOptions) -> Tensor:
    """Each row's random number, [rows,1]."""
    zero = torch.zeros(logits.shape[0], 1, dtype=torch.int64, device=logits.device)
    row = torch.arange(logits.shape[0], device=logits.device).unsqueeze(1)
    stream = zero if isinstance(options.seed, Tensor) else row
    offset_low, offset_high = split(_column(options.offset, logits, torch.int64))
    words = philox(_column(options.seed, logits, torch.int64), (offset_low, offset_high, stream, zero))
    return ((words[0] << 21) | (words[1] >> 11)).to(widest(logits)) * 2.0**-53


def _kept_masses(logits: Tensor, options: SamplingOptions) -> tuple[Tensor, Tensor]:
    """The masses that pass the filters, with 1 for the largest, and which rows [rows,1] can be sampled."""
    dtype = widest(logits)
    temperature = _column(options.temperature, logits, dtype)
    top_k = _column(options.top_k, logits, torch.int64)
    top_p = _column(options.top_p, logits, dtype)
    min_p = _column(options.min_p, logits, dtype)
    ranked, ids = logits.to(dtype).sort(dim=1, descending=True, stable=True)
    largest = logits.detach().amax(1, keepdim=True).to(dtype)
    valid = largest.isfinite() & (temperature >= 0) & (top_k >= 1)
    valid = valid & (top_p > 0) & (top_p <= 1) & (min_p >= 0) & (min_p <= 1)

    greedy = temperature == 0
    impossible = ranked == -math.inf
    divisor = temperature.masked_fill(greedy, 1).clamp(min=torch.finfo(dtype).tiny)
    masses = ((ranked - largest).masked_fill(impossible, 0) / divisor).exp()
    rank = torch.arange(logits.shape[1], device=logits.device)
    masses = masses.masked_fill(impossible | (rank >= top_k.masked_fill(greedy, 1)), 0)
    cumulative = masses.detach().cumsum(1)
    mass_before = torch.nn.functional.pad(cumulative[:, :-1], (1, 0))
    in_nucleus = (mass_before < top_p * cumulative[:, -1:]) | (top_p == 1)
    masses = torch.where(in_nucleus & (masses >= min_p), masses, 0)
    return torch.zeros_like(masses).scatter(1, ids, masses), valid


def _column(option: float | Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(option, Tensor):
        return option.to(dtype).unsqueeze(1)
    return torch.full((logits.shape[0], 1), option, dtype=dtype, device=logits.device)
