"""The fused sampler as logits processors for transformers' `generate`."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopPLogitsWarper

from fastlm.ops.sampling import sample, sampling_probs


class Sampler(LogitsProcessor):
    """Draws each token with `fastlm.sample`, and leaves every other token impossible.

    Pass it last, with `do_sample=False`, which also keeps the checkpoint's own sampling options out. With a
    seed, a call of `generate` is repeatable.

    Example:
        model.generate(input_ids, logits_processor=[Sampler(temperature=0.8, top_p=0.9)], do_sample=False)
    """

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
    ) -> None:
        self.options: dict[str, Any] = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
        }
        sample(torch.zeros(0, 1), offset=0, **self.options)  # a bad option raises here, and not mid-way

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        tokens = sample(scores, offset=input_ids.shape[1], **self.options)
        # A GPU gives -1 for a row with NaN, which is out of range here and so cannot pass for a token.
        return torch.full_like(scores, -math.inf).scatter_(1, tokens.unsqueeze(1), 0.0)


class TopP(TopPLogitsWarper):
    """transformers' filter without its sort of the vocabulary. Of tied tokens, the lower ids stay."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        dropped = sampling_probs(scores.detach(), top_p=self.top_p) == 0
        return scores.masked_fill(dropped, self.filter_value)


def fused(processor: LogitsProcessor) -> LogitsProcessor:
    """The processor, or a faster one that keeps the same tokens."""
    if type(processor) is TopPLogitsWarper and processor.min_tokens_to_keep == 1 and processor.top_p > 0:
        return TopP(processor.top_p, processor.filter_value)
    return processor
