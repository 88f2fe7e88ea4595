"""Tasks done by a language model with no training: each is a text whose likely continuation is the answer.

    python examples/prompting.py --sentiment "A joy from start to finish."
    python examples/prompting.py --evaluate examples/data/reviews.csv --shots 4
    python examples/prompting.py --answer "What is the capital of Italy?"
    python examples/prompting.py --summarise examples/data/article.txt
    python examples/prompting.py --rank corpus.txt

--shots puts solved examples before the question. With none, the prompt is zero-shot. A small model's
accuracy swings with the template's wording, so measure yours with --evaluate.
"""

import argparse
import itertools
import random
from collections.abc import Sequence
from pathlib import Path

import common
import files
import torch

import fastlm

SENTIMENT = '"{}" Overall, this review is'
QUESTION = "Question: {}\nAnswer:"
SUMMARY = "{}\n\ntl;dr:"


def few_shot(template: str, solved: Sequence[files.Pair], text: str) -> str:
    return "".join(f"{template.format(given)} {answer}\n" for given, answer in solved) + template.format(text)


def label_probabilities(generator: fastlm.Generator, prompt: str, labels: Sequence[str]) -> dict[str, float]:
    """P(label | prompt), renormalised over the labels."""
    scores = torch.tensor(generator.score(prompt, [f" {label}" for label in labels]))
    return dict(zip(labels, fastlm.softmax(scores).tolist(), strict=True))


def first_line(generator: fastlm.Generator, prompt: str, max_new_tokens: int) -> str:
    """Of the likeliest continuation. After it, a model tends to make up a question of its own."""
    assert generator.tokenizer is not None
    given = len(generator.tokenizer.encode(prompt))
    special = torch.tensor(list(generator.tokenizer.special_ids), dtype=torch.int64)

    def say_something(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """A chat model often ends a plain prompt at once, so the first token may not be a special one."""
        return (
            logits.index_fill(1, special.to(logits.device), -torch.inf) if ids.shape[1] == given else logits
        )

    completion = generator.generate(
        prompt, max_new_tokens=max_new_tokens, temperature=0, logits_processors=say_something
    )
    return completion.text.strip().partition("\n")[0]


def labelled(path: Path, options: argparse.Namespace) -> list[files.Pair]:
    """Shuffled, with the labels taking turns, so that the first few rows are balanced."""
    rows = list(files.read_labelled(path, options.text_column, options.label_column).values())
    random.Random(0).shuffle(rows)
    groups = [[row for row in rows if row[1] == name] for name in sorted({label for _, label in rows})]
    return [row for turn in itertools.zip_longest(*groups) for row in turn if row]


def shots(solved: Sequence[files.Pair], count: int) -> Sequence[files.Pair]:
    if not 0 <= count <= len(solved):
        raise ValueError(
            f"--shots is {count}; expected 0 to the {len(solved)} solved examples (see --examples)"
        )
    return solved[:count]


def sentiment(generator: fastlm.Generator, options: argparse.Namespace) -> None:
    rows = labelled(options.examples, options) if options.examples else []
    labels = sorted({label for _, label in rows}) or ["negative", "positive"]
    prompt = few_shot(SENTIMENT, shots(rows, options.shots), options.sentiment)
    for label, share in label_probabilities(generator, prompt, labels).items():
        common.say(f"P({label}) = {share:.3f}")


def evaluate(generator: fastlm.Generator, options: argparse.Namespace) -> None:
    """The Generator computes the solved examples once, as every prompt starts with them."""
    rows = labelled(options.evaluate, options)
    labels = sorted({label for _, label in rows})
    solved = shots(labelled(options.examples, options) if options.examples else rows[:-1], options.shots)
    tested = [row for row in rows if row not in solved]
    right = 0
    for text, label in common.progress(tested, "row"):
        shares = label_probabilities(generator, few_shot(SENTIMENT, solved, text), labels)
        right += max(shares, key=shares.__getitem__) == label
    common.say(f"{len(solved)}-shot accuracy: {right} of {len(tested)}")


def answer(generator: fastlm.Generator, options: argparse.Namespace) -> None:
    solved = list(files.read_pairs(options.examples).values()) if options.examples else []
    passage = files.read_prose(options.passage) + "\n\n" if options.passage else ""
    prompt = passage + few_shot(QUESTION, shots(solved, options.shots), options.answer)
    common.say(first_line(generator, prompt, options.max_new_tokens))


def summarise(generator: fastlm.Generator, options: argparse.Namespace) -> None:
    prompt = SUMMARY.format(files.read_prose(options.summarise))
    common.say(first_line(generator, prompt, options.max_new_tokens))


def rank(generator: fastlm.Generator, options: argparse.Namespace) -> None:
    """Fluent prose comes first and noise last. Repetitive text is predictable too, and ranks high."""
    assert generator.tokenizer is not None
    documents = files.read_lines(options.rank)
    context = min(1024, generator.config.context)
    perplexities = {}
    for line in common.progress(list(documents), "document"):
        ids = generator.tokenizer.encode(documents[line], add_special_tokens=False)
        perplexities[line] = generator.perplexity(ids, context) if len(ids) > 1 else float("inf")
    common.say("perplexity\tline\tdocument")
    for line in sorted(documents, key=perplexities.__getitem__):
        common.say(f"{perplexities[line]:.1f}\t{line}\t{documents[line]}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--sentiment", metavar="TEXT", help="compare P(positive) with P(negative)")
    add("--evaluate", type=Path, metavar="CSV", help="measure that on texts whose labels are words")
    add("--answer", metavar="QUESTION")
    add("--summarise", type=Path, metavar="FILE")
    add("--rank", type=Path, metavar="FILE", help="sort its lines by perplexity, as a quality filter")
    add = parser.add_argument
    add("--examples", type=Path, help="solved ones: a CSV, or JSON Lines of prompt and response for --answer")
    add("--shots", type=int, help="how many of them to show (default: 4 with --examples, else 0)")
    add("--passage", type=Path, help="a text for --answer to read first")
    add("--max-new-tokens", type=common.count, default=64, help="in an answer or a summary")
    common.add_column_options(parser)
    options = common.parse(parser, argv)
    if options.shots is None:
        options.shots = 4 if options.examples else 0

    generator = fastlm.Generator.from_pretrained(options.model, device=options.device)
    for task in (sentiment, evaluate, answer, summarise, rank):
        if getattr(options, task.__name__) is not None:
            task(generator, options)


if __name__ == "__main__":
    common.run(main)
