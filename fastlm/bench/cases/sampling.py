"""Top-p sampling against transformers' logits warpers and multinomial. Shapes are rows x vocabulary."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Setting, as_small_call

TEMPERATURE = 0.8
TOP_P = 0.9

# The logits' deviation. The nucleus is half the vocabulary when flat, and a few tokens when peaked.
SPREADS = {"flat": 1.0, "peaked": 6.0}


def evidence(sample: Callable[[Tensor], Tensor], distribution: Callable[[Tensor], Tensor]) -> Contender:
    """Draws differ, so the distributions are compared, and each draw must lie in its own."""

    def gather(logits: Tensor) -> tuple[Tensor, Tensor]:
        probs = distribution(logits)
        # Half-precision logits tie at the cut, and transformers may keep any of the tied.
        least_kept = logits.masked_fill(probs == 0, torch.inf).amin(-1, keepdim=True)
        return probs, logits.gather(-1, sample(logits).view(-1, 1)) >= least_kept

    return Contender(sample, evidence=gather)


def sorted_top_p(logits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The distribution, as plain PyTorch finds it."""
    probs, order = (logits.to(dtype) / TEMPERATURE).softmax(-1).sort(descending=True, stable=True)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= TOP_P, 0)
    return torch.empty_like(probs).scatter_(-1, order, probs / probs.sum(-1, keepdim=True))


def transformers_rival(top_k: int | None) -> Contender:
    @functools.cache
    def warpers() -> list[Any]:
        from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

        cuts = [TopKLogitsWarper(top_k)] if top_k else []
        return [TemperatureLogitsWarper(TEMPERATURE), *cuts, TopPLogitsWarper(TOP_P)]

    def warp(scores: Tensor) -> Tensor:
        for warper in warpers():
            scores = warper(None, scores)
        return scores.softmax(-1)

    def distribution(logits: Tensor) -> Tensor:
        # A slope far below the logits' spacing breaks ties towards the lower id, as fastlm does.
        ids = torch.arange(logits.shape[-1], dtype=torch.float64, device=logits.device)
        return warp(logits.double() - 1e-13 * ids)

    def sample(logits: Tensor) -> Tensor:
        return torch.multinomial(warp(logits.float()), 1)

    return evidence(sample, distribution)


def sampling_case(
    setting: Setting, rows: int, vocabulary: int, spread: str, top_k: int | None = None
) -> Case:
    rows, vocabulary = setting.size(rows, 4), setting.size(vocabulary, 1000)
    options: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": top_k, "top_p": TOP_P}
    ours = evidence(
        functools.partial(fastlm.sample, **options), functools.partial(fastlm.sampling_probs, **options)
    )
    if setting.table == "quick":
        rival = {"torch": evidence(lambda logits: torch.multinomial(sorted_top_p(logits), 1), sorted_top_p)}
    else:
        rival = {"transformers": transformers_rival(top_k)}
    return Case(
        f"sample {'top-k+top-p' if top_k else 'top-p'} {spread} {rows}x{vocabulary}",
        setting.dtype,
        lambda: (setting.randn(rows, vocabulary, std=SPREADS[spread]),),
        setting.ours(ours, also_forced=True) | rival,
        tolerance=1e-2,
        gigabytes=4,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    for (rows, vocabulary), spread in itertools.product(((1, 50257), (1, 151936), (16, 128256)), SPREADS):
        yield sampling_case(setting, rows, vocabulary, spread)
    yield sampling_case(setting, 1, 128256, "flat", top_k=50)


def sweep_table(setting: Setting) -> Iterator[Case]:
    for spread, rows, vocabulary in itertools.product(SPREADS, (1, 16, 256), (50257, 151936)):
        yield replace(sampling_case(setting, rows, vocabulary, spread), group=f"sample top-p {spread}")


def gpu_table(setting: Setting) -> Iterator[Case]:
    for rows, spread in itertools.product((1, 16, 256), SPREADS):
        yield sampling_case(setting, rows, 128256, spread)
    yield sampling_case(setting, 1, 128256, "flat", top_k=50)
    yield as_small_call(sampling_case(setting, 1, 128256, "peaked"))
