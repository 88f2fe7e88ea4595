"""The original Transformer, built from fastlm.nn layers, learns to turn one short string into another.

    python examples/encoder_decoder.py
    python examples/encoder_decoder.py --pairs pairs.jsonl --predict "a prompt"

It reads and writes characters. With no --pairs it learns to rewrite dates: "9 March 1987" as "1987-03-09".
"""

import datetime
import math
import random
from collections.abc import Sequence
from pathlib import Path

import common
import corpus
import files
import torch
import trainer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fastlm
from fastlm.models.positions import sinusoids

PAD, START, END, UNKNOWN = range(4)


class EncoderDecoder(nn.Module):
    """Norms after the residuals, sinusoidal positions, and one matrix for both embeddings and the head."""

    def __init__(self, vocab_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.encoder = nn.ModuleList(
            fastlm.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True)
            for _ in range(layers)
        )
        self.decoder = nn.ModuleList(
            fastlm.nn.TransformerDecoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True)
            for _ in range(layers)
        )

    def embed(self, ids: Tensor) -> Tensor:
        width = self.embedding.embedding_dim
        return self.embedding(ids) * math.sqrt(width) + sinusoids(ids.shape[1], width).to(ids.device)

    def encode(self, source: Tensor) -> Tensor:
        hidden = self.embed(source)
        for layer in self.encoder:
            hidden = layer(hidden, src_key_padding_mask=source == PAD)
        return hidden

    def decode(self, target: Tensor, source: Tensor, memory: Tensor) -> Tensor:
        """Each place attends to the target so far, and then across to the whole of the encoded source."""
        hidden = self.embed(target)
        future = target.new_ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1)
        for layer in self.decoder:
            hidden = layer(hidden, memory, future, memory_key_padding_mask=source == PAD, tgt_is_causal=True)
        return hidden

    def loss(self, source: Tensor, target: Tensor) -> Tensor:
        hidden = self.decode(target[:, :-1], source, self.encode(source)).flatten(0, 1)
        return fastlm.linear_cross_entropy(
            hidden, self.embedding.weight, target[:, 1:].flatten(), ignore_index=PAD, label_smoothing=0.1
        )

    @torch.no_grad()
    def generate(self, source: Tensor, longest: int) -> list[list[int]]:
        """Greedily, up to each row's END."""
        memory = self.encode(source)
        target = torch.full_like(source[:, :1], START)
        while target.shape[1] <= longest and not (target == END).any(1).all():
            logits = fastlm.linear(self.decode(target, source, memory)[:, -1], self.embedding.weight)
            target = torch.cat([target, fastlm.sample(logits, temperature=0)[:, None]], 1)
        return [row[1 : [*row, END].index(END)] for row in target.tolist()]


def dates(count: int) -> list[files.Pair]:
    rng = random.Random(0)
    days = [datetime.date(1900, 1, 1) + datetime.timedelta(day) for day in rng.sample(range(60_000), count)]
    forms = ("{0.day} {0:%B %Y}", "{0:%b} {0.day}, {0.year}", "{0.day}.{0.month}.{0.year}")
    return [(rng.choice(forms).format(day), day.isoformat()) for day in days]


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__)
    add = parser.add_argument
    add("--pairs", type=Path, help='JSON Lines of {"prompt": ..., "response": ...}; a tenth is held out')
    add("--predict", action="append", default=[], metavar="TEXT", help="answer this; may be repeated")
    add("--width", type=common.count, default=64, help="of the hidden state; a multiple of 4")
    add("--layers", type=common.count, default=2, help="in the encoder, and again in the decoder")
    trainer.add_options(parser, steps=1000, batch_size=32, learning_rate=3e-3)
    options = common.parse(parser, argv)
    if options.width % 4:
        parser.error(f"--width is {options.width}; expected a multiple of the 4 heads")

    pairs = list(files.read_pairs(options.pairs).values()) if options.pairs else dates(5000)
    random.Random(0).shuffle(pairs)
    training, held_out = corpus.hold_out(pairs)
    if not training:
        raise ValueError(f"{options.pairs} has one pair; expected several, so that some can be held out")
    alphabet = ["", "", "", "?", *sorted({character for pair in training for character in "".join(pair)})]
    numbers = {character: number for number, character in enumerate(alphabet)}
    longest = max(len(response) for _, response in pairs) + 1
    model = EncoderDecoder(len(alphabet), options.width, options.layers).to(options.device)

    def encode(texts: Sequence[str]) -> Tensor:
        rows = [torch.tensor([START, *(numbers.get(each, UNKNOWN) for each in text), END]) for text in texts]
        return pad_sequence(rows, batch_first=True, padding_value=PAD).to(options.device)

    def batch_loss(rng: random.Random) -> Tensor:
        prompts, responses = zip(*rng.choices(training, k=options.batch_size), strict=True)
        return model.loss(encode(prompts), encode(responses))

    list(trainer.train(model, batch_loss, options))
    prompts = [*options.predict, *(prompt for prompt, _ in held_out)]
    answers = {}
    for start in common.progress(range(0, len(prompts), options.batch_size), "batch"):
        batch = prompts[start : start + options.batch_size]
        for prompt, ids in zip(batch, model.generate(encode(batch), longest), strict=True):
            answers[prompt] = "".join(alphabet[token] for token in ids)
    for prompt in options.predict or prompts[:5]:
        common.say(f"{prompt} -> {answers[prompt]}")
    right = sum(answers[prompt] == response for prompt, response in held_out)
    common.say(f"exactly right: {right} of {len(held_out)} held-out pairs")


if __name__ == "__main__":
    common.run(main)
