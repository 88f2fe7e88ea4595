"""From a text to batches: a tokenizer, a held-out part, and windows of tokens."""

import math
import random
import sys
from collections.abc import Sequence
from typing import TypeVar

import tokenizers
import torch
from torch import Tensor

Item = TypeVar("Item")

START, END = "<|start|>", "<|end|>"
START_ID, END_ID = 0, 1


def train_tokenizer(texts: Sequence[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Byte-pair encoding over bytes, so that no text is unknown to it."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[START, END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=sys.stdout.isatty(),
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def hold_out(items: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """The training part, and the last tenth for validation."""
    cut = len(items) - math.ceil(len(items) / 10)
    return items[:cut], items[cut:]


def cut_windows(tokens: Tensor, length: int, part: str) -> Tensor:
    """[windows, length], side by side. The tokens left over are dropped."""
    if not 2 <= length <= len(tokens):
        raise ValueError(
            f"the {part} part of the text has {len(tokens)} tokens and --context is {length}; "
            "expected a context of at least 2, and a text that fills it"
        )
    return tokens.unfold(0, length, length)


def random_windows(tokens: Tensor, length: int, batch_size: int, rng: random.Random) -> Tensor:
    starts = [rng.randrange(len(tokens) - length + 1) for _ in range(batch_size)]
    return torch.stack([tokens[start : start + length] for start in starts])
