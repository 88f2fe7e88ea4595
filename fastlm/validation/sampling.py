"""The cases of sampling, judged by the exact kept set and by the token that the random number names."""

import math
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.options import SamplingOptions
from fastlm.reference.sampling import uniform
from fastlm.validation.accuracy import Mismatch, assert_accurate, poisoned_outputs
from fastlm.validation.trial import ALL, Trial, case, restride

# A cut or a draw may be the exact one for some threshold this close to the given one.
_SLACK = 1e-6
# Masses are summed in fixed point, so a token this much less likely than the best may count as impossible.
_NEGLIGIBLE = 1e-9


def assert_samples(logits: Tensor, seed: int | Tensor = 5, offset: int | Tensor = 3, **filters: Any) -> None:
    """Checks `sampling_probs` and `sample` on logits [rows,V]."""
    with poisoned_outputs():
        probs = fastlm.sampling_probs(logits, **filters)
        tokens = fastlm.sample(logits, seed=seed, offset=offset, **filters).unsqueeze(1)
    exact = _check_probs(logits, probs, **filters)
    if ((tokens < 0) | (tokens >= logits.shape[1])).any():
        raise Mismatch(f"tokens are out of range: {tokens.flatten()[:8].tolist()}")
    number = uniform(logits, SamplingOptions(1.0, 1, 1.0, 0.0, seed, offset))
    end = exact.cumsum(1).gather(1, tokens)
    start = end - exact.gather(1, tokens)
    wrong = (start == end) | (number < start - _SLACK) | (number > end + _SLACK)
    if wrong.any():
        row = int(wrong.int().argmax())
        raise Mismatch(
            f"row {row} drew token {int(tokens[row])}, which covers [{start[row].item():.7f}, "
            f"{end[row].item():.7f}), for {number[row].item():.7f}; {int(wrong.sum())} rows are wrong"
        )


def _check_probs(
    logits: Tensor,
    probs: Tensor,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
) -> Tensor:
    """Returns the float64 distribution over the set that was kept."""
    width = logits.shape[1]
    temperature, top_k, top_p, min_p = (
        torch.as_tensor(option, dtype=torch.float64, device=logits.device).reshape(-1, 1)
        for option in (temperature, width if top_k is None else top_k, top_p, min_p)
    )
    ranked, ids = logits.double().sort(dim=1, descending=True, stable=True)
    rank = torch.arange(width, device=logits.device)
    exponents = (ranked - ranked[:, :1]) / temperature.masked_fill(temperature == 0, 1)
    exponents = exponents.masked_fill(rank >= torch.where(temperature == 0, 1, top_k), -math.inf)
    masses = exponents.exp()
    before = (masses.cumsum(1) - masses) / masses.sum(1, keepdim=True)
    surely = ((before < top_p - _SLACK) | (top_p == 1) | (rank == 0)) & (masses > _NEGLIGIBLE)
    fewest = (surely & (masses >= (min_p * (1 + _SLACK)).clamp(max=1))).sum(1)
    most = ((before < top_p + _SLACK) & (masses >= min_p * (1 - _SLACK)) & (masses > 0)).sum(1)

    if probs.isnan().any():
        raise Mismatch(f"the probabilities of {int(probs.isnan().any(1).sum())} rows hold NaN")
    kept = probs.gather(1, ids) > 0
    count = torch.where(kept, rank + 1, 0).amax(1)
    skipped = (~kept & (rank < count.unsqueeze(1)) & (masses > _NEGLIGIBLE)).sum(1)
    wrong = (count < fewest) | (count > most) | (skipped > 0)
    if wrong.any():
        row = int(wrong.int().argmax())
        raise Mismatch(
            f"row {row} keeps the best {int(count[row])} tokens but for {int(skipped[row])}; expected all of "
            f"the best {int(fewest[row])} to {int(most[row])}; {int(wrong.sum())} rows are wrong"
        )
    exponents = torch.empty_like(exponents).scatter_(1, ids, exponents.masked_fill(~kept, -math.inf))
    exact = exponents.softmax(1)
    assert_accurate(probs, exact, exponents.float().softmax(1), "the probabilities")
    return exact


def check_sampling(
    trial: Trial, rows: int, width: int, spread: float = 3.0, layout: str = "contiguous", **options: Any
) -> None:
    assert_samples(restride(trial.normal(rows, width, scale=spread), layout), **options)


def check_row_options(trial: Trial, width: int) -> None:
    logits = trial.normal(5, width, scale=2).masked_fill(trial.uniform(5, width) < 0.2, -math.inf)
    assert_samples(
        logits,
        temperature=trial.tensor([0.0, 0.5, 1.0, 2.0, 1.0], torch.float32),
        top_k=trial.tensor([5, 40, 2**40, width // 2, 1], torch.int64),
        top_p=trial.tensor([1.0, 0.9, 0.5, 1.0, 0.3], torch.float32),
        min_p=trial.tensor([0.0, 0.0, 0.01, 0.1, 1.0], torch.float32),
        seed=trial.tensor([0, -1, 2**40 + 1, 7, 7], torch.int64),
        offset=trial.tensor([0, 1, 2**33 + 5, 3, -2], torch.int64),
    )


CASES = {
    "sampling": [
        case("no filter", ALL, check_sampling, 3, 1000, seed=-(2**62) - 9, offset=2**32 + 1),
        case("greedy", ALL, check_sampling, 2, 1000, temperature=0.0),
        case("one token", ALL, check_sampling, 2, 1, top_p=0.5),
        case("top-k", ALL, check_sampling, 2, 1000, layout="unaligned", top_k=50, temperature=0.7),
        case("top-p", ALL, check_sampling, 2, 1000, layout="every other", top_p=0.9),
        case("min-p", ALL, check_sampling, 2, 1000, layout="negated", min_p=0.05, temperature=1.5),
        case("flat", ALL, check_sampling, 1, 9001, spread=0.05, top_p=0.95),
        case(
            "every filter", ALL, check_sampling, 1, 9001, top_k=3000, top_p=0.97, min_p=1e-4, temperature=1.3
        ),
        case("row options", ALL, check_row_options, 1000),
    ]
}
