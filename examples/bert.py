"""Transfer learning with an encoder: BERT fills in a masked word, or learns to classify texts.

    python examples/bert.py --fill "The capital of France is [MASK]."
    python examples/bert.py --train examples/data/reviews.csv --freeze --predict "I want my money back."

The model is transformers' own, and `fastlm.patch` moves it onto the kernels.
"""

import argparse
import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import checkpoints
import common
import corpus
import files
import torch
import trainer
import transformers
from torch import Tensor

import fastlm


@torch.no_grad()
def fill(options: argparse.Namespace) -> None:
    tokenizer = checkpoints.load_tokenizer(options.model)
    if tokenizer.mask_token is None:
        raise ValueError(f"{options.model} has no mask token; expected an encoder such as BERT")
    text = options.fill.replace("[MASK]", tokenizer.mask_token)
    inputs = tokenizer(text, truncation=True, return_tensors="pt").to(options.device)
    is_masked = inputs["input_ids"] == tokenizer.mask_token_id
    if not is_masked.any():
        raise ValueError("there is no [MASK] in the part of the text that fits the model")
    model = checkpoints.load_patched(transformers.AutoModelForMaskedLM, options)
    for probabilities in fastlm.softmax(model(**inputs).logits[is_masked]):
        best = zip(*probabilities.topk(5), strict=True)
        common.say("[MASK]: " + ", ".join(f"{tokenizer.decode(token)} {share:.1%}" for share, token in best))


def classify(options: argparse.Namespace) -> None:
    rows = list(files.read_labelled(options.train, options.text_column, options.label_column).values())
    counts = Counter(label for _, label in rows)
    labels = sorted(counts)
    if not 2 <= len(labels) < len(rows):
        raise ValueError(
            f"{options.train} has {len(labels)} different labels in {len(rows)} rows; "
            "expected at least 2, and several rows for each"
        )
    random.Random(0).shuffle(rows)
    training, held_out = corpus.hold_out(rows)
    common.say("rows by label: " + ", ".join(f"{label} {counts[label]:,}" for label in labels))
    if options.output:
        checkpoints.check_output(options.output)

    tokenizer = checkpoints.load_tokenizer(options.model)
    model = checkpoints.load_patched(
        transformers.AutoModelForSequenceClassification,
        options,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        ignore_mismatched_sizes=True,  # a head for another number of labels is made anew
    )
    model.base_model.requires_grad_(not options.freeze)
    options.learning_rate = options.learning_rate or (1e-2 if options.freeze else 5e-5)
    longest = min(options.context, model.config.max_position_embeddings, tokenizer.model_max_length)

    def logits(texts: Sequence[str]) -> Any:
        inputs = tokenizer(
            list(texts), padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )
        return model(**inputs.to(options.device)).logits

    def batch_loss(rng: random.Random) -> Tensor:
        texts, answers = zip(*rng.choices(training, k=options.batch_size), strict=True)
        model.base_model.train(not options.freeze)  # a frozen encoder's dropout would only add noise
        targets = torch.tensor([labels.index(answer) for answer in answers], device=options.device)
        return fastlm.cross_entropy(logits(texts), targets)

    list(trainer.train(model, batch_loss, options))
    if options.output:
        checkpoints.save(options.output, model, tokenizer)
    with torch.no_grad():
        right = sum(
            labels[logits([text]).argmax()] == label for text, label in common.progress(held_out, "row")
        )
        common.say(f"held-out accuracy: {right} of {len(held_out)}")
        for text in options.predict:
            share, index = fastlm.softmax(logits([text])[0]).max(0)
            common.say(f"{labels[index]} {share:.0%}: {text}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__, model="google-bert/bert-base-uncased")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--fill", metavar="TEXT", help="a text with [MASK] for each word to fill in")
    add("--train", type=Path, metavar="CSV", help="labelled texts, of which a tenth is held out")
    add = parser.add_argument
    add("--freeze", action="store_true", help="train the head at a rate of 1e-2, not everything at 5e-5")
    add("--predict", action="append", default=[], metavar="TEXT", help="classify this; may be repeated")
    add("--output", type=Path, help="a folder for the trained classifier")
    add("--context", type=common.count, default=128, help="texts are cut to this many tokens")
    common.add_column_options(parser)
    trainer.add_options(parser, steps=60, batch_size=16, learning_rate=None)
    options = common.parse(parser, argv)
    (classify if options.train else fill)(options)


if __name__ == "__main__":
    common.run(main)
