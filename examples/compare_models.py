"""Compares an n-gram, a feed-forward, an LSTM and a transformer language model on one text.

    python examples/compare_models.py book.txt

All four share a tokenizer, the held-out windows and `fastlm.sample`. The neural ones share the batches and
`fastlm.linear_cross_entropy`, which works in any model that ends in a linear layer.
"""

import argparse
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import common
import corpus
import files
import torch
import trainer
from torch import Tensor, nn
from torch.nn import functional

import fastlm
from fastlm.models import Config


class NGram:
    """Counts, with interpolated Kneser-Ney smoothing."""

    DISCOUNT = 0.75

    def __init__(self, tokens: list[int], vocab_size: int, order: int) -> None:
        self.vocab_size = vocab_size
        self.order = order
        self.followers: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
        grams = list(zip(*(tokens[shift:] for shift in range(order)), strict=False))
        for _ in range(order):
            for gram in grams:
                self.followers[gram[:-1]][gram[-1]] += 1
            # A shorter n-gram counts once for each different token that comes before it.
            grams = [gram[1:] for gram in set(grams)]
        self.totals = {history: counts.total() for history, counts in self.followers.items()}

    def probability(self, history: Sequence[int], token: int) -> float:
        result = 1 / self.vocab_size
        for length in range(min(self.order - 1, len(history)) + 1):
            recent = tuple(history[len(history) - length :])
            if counts := self.followers.get(recent):
                kept = max(counts[token] - self.DISCOUNT, 0)
                result = (kept + self.DISCOUNT * len(counts) * result) / self.totals[recent]
        return result

    def loss(self, ids: Tensor) -> Tensor:
        found = [self.probability(row[:end], row[end]) for row in ids.tolist() for end in range(1, len(row))]
        return -torch.tensor(found).log().mean()

    def next_logits(self, ids: Tensor) -> Tensor:
        history = ids[0].tolist()
        return torch.tensor([[self.probability(history, token) for token in range(self.vocab_size)]]).log()


class Neural(nn.Module):
    """Embeddings, a `body` that mixes each with those before it, and a head tied to the embeddings."""

    def __init__(self, vocab_size: int, width: int, body: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.body = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(0.1), body, nn.LayerNorm(width), nn.Dropout(0.1)
        )

    def loss(self, ids: Tensor) -> Tensor:
        hidden = self.body(self.embedding(ids[:, :-1]))
        return fastlm.linear_cross_entropy(hidden.flatten(0, 1), self.embedding.weight, ids[:, 1:].flatten())

    def next_logits(self, ids: Tensor) -> Tensor:
        return fastlm.linear(self.body(self.embedding(ids))[:, -1], self.embedding.weight)


class FeedForward(nn.Module):
    """One hidden layer over the last `span` embeddings, side by side."""

    def __init__(self, width: int, span: int) -> None:
        super().__init__()
        self.span = span
        self.mlp = nn.Sequential(nn.Linear(span * width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(functional.pad(x, (0, 0, self.span - 1, 0)).unfold(1, self.span, 1).flatten(2))


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, 2 * width, batch_first=True)
        self.output = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # not every CPU has a bfloat16 LSTM
            return self.output(self.lstm(x.float())[0])


class Attentive(fastlm.Transformer):
    def loss(self, ids: Tensor) -> Tensor:
        return self(ids, labels=ids).loss

    def next_logits(self, ids: Tensor) -> Tensor:
        return self(ids).logits[:, -1]


Model = NGram | Neural | Attentive


def fit(model: Neural | Attentive, tokens: Tensor, options: argparse.Namespace) -> None:
    def batch_loss(rng: random.Random) -> Tensor:
        return model.loss(corpus.random_windows(tokens, options.context, options.batch_size, rng))

    list(trainer.train(model.to(options.device), batch_loss, options))


@torch.no_grad()
def perplexity(model: Model, windows: Tensor, batch_size: int) -> float:
    batches = windows.split(batch_size)
    losses = [model.loss(ids).item() for ids in common.progress(batches, "batch")]
    return math.exp(statistics.fmean(losses, [len(ids) for ids in batches]))


@torch.no_grad()
def sample(model: Model, ids: Tensor, options: argparse.Namespace) -> list[int]:
    for step in range(40):
        logits = model.next_logits(ids[:, -options.context :])
        token = fastlm.sample(logits, top_p=0.9, seed=options.seed, offset=step)
        ids = torch.cat([ids, token[:, None].to(ids.device)], 1)
    return ids[0].tolist()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file; its last tenth is held out")
    add("--vocab-size", type=common.count, default=2048, help="the most tokens in the tokenizer")
    add("--order", type=common.count, default=4, help="the n of the n-gram and the feed-forward model")
    add("--width", type=common.count, default=128, help="of the embeddings; a multiple of 8")
    add("--context", type=common.count, default=64, help="tokens in a window")
    trainer.add_options(parser, steps=2500, batch_size=16, learning_rate=3e-3)
    options = common.parse(parser, argv)
    if options.order < 2:
        parser.error("--order is 1; expected at least 2, for one token of history")

    texts = ["".join(part) for part in corpus.hold_out(files.read_prose(options.text))]
    tokenizer = corpus.train_tokenizer(texts[:1], options.vocab_size)
    training, held_out = (torch.tensor(tokenizer.encode(text).ids, device=options.device) for text in texts)
    corpus.cut_windows(training, options.context, "training")
    windows = corpus.cut_windows(held_out, options.context, "held-out")
    vocab_size, width = tokenizer.get_vocab_size(), options.width
    config = Config.create(
        vocab_size=vocab_size, width=width, layers=2, heads=4, context=options.context, dropout=0.1
    )
    models: dict[str, Model] = {
        f"{options.order}-gram": NGram(training.tolist(), vocab_size, options.order),
        "feed-forward": Neural(vocab_size, width, FeedForward(width, options.order - 1)),
        "LSTM": Neural(vocab_size, width, Recurrent(width)),
        "transformer": Attentive(config),
    }

    table = [f"{'model':<14}{'parameters':>12}{'perplexity':>12}"]
    for name, model in models.items():
        if isinstance(model, NGram):
            size = sum(map(len, model.followers.values()))
        else:
            size = sum(value.numel() for value in model.parameters())
            fit(model, training, options)
        table.append(f"{name:<14}{size:>12,}{perplexity(model, windows, options.batch_size):>12.1f}")
        common.say(f"{name}: {tokenizer.decode(sample(model, windows[:1, :8], options))!r}\n")
    common.say(f"{len(training):,} training and {len(held_out):,} held-out tokens, of {vocab_size:,} kinds")
    common.say("\n".join(table))


if __name__ == "__main__":
    common.run(main)
