"""Draws what temperature, top-k and top-p do to a model's next-token distribution.

    python examples/plot_sampling.py --output sampling.png

Each prompt is a row. The first default has many good continuations and the second has one: top-k keeps as
many tokens in both, while top-p keeps as many as the distribution calls for.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
import torch
from matplotlib.figure import Figure

import fastlm
from fastlm.generation.tokenizer import Tokenizer
from fastlm.models.checkpoint import Checkpoint

PROMPTS = ["She opened the door and saw a", "Thank you very"]
SHOWN = 15


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__, model="openai-community/gpt2")
    add = parser.add_argument
    add("prompts", nargs="*", help="(default: one with a flat distribution and one with a peaked)")
    add("--output", type=Path, default=Path("sampling.png"), help="the picture")
    add("--temperatures", type=common.positive, nargs=2, default=[0.5, 1.5], help="a low and a high one")
    add("--top-k", type=common.count, default=5, help="tokens to keep")
    add("--top-p", type=common.positive, default=0.9, help="probability to keep")
    options = common.parse(parser, argv)
    prompts = options.prompts or PROMPTS
    filters: dict[str, dict[str, Any]] = {
        **{f"temperature {value}": {"temperature": value} for value in options.temperatures},
        f"top-k {options.top_k}": {"top_k": options.top_k},
        f"top-p {options.top_p}": {"top_p": options.top_p},
    }

    model = fastlm.Transformer.from_pretrained(options.model, torch.float32, options.device)
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(options.model))
    figure = Figure(figsize=(3.2 * len(filters), 4 * len(prompts)), layout="constrained")
    for prompt, row in zip(prompts, figure.subfigures(len(prompts), squeeze=False).flat, strict=True):
        if not (ids := tokenizer.encode(prompt)):
            raise ValueError("a prompt is empty; expected some text to continue")
        with torch.no_grad():
            logits = model(torch.tensor([ids], device=options.device)).logits[0, -1].cpu()
        before, likeliest = fastlm.softmax(logits).topk(SHOWN)
        words = [repr(tokenizer.decode([token])) for token in likeliest.tolist()]
        row.suptitle(f"{prompt!r} ...", fontweight="bold", parse_math=False)
        common.say(f"{prompt!r}: the likeliest token is {words[0]}, at {before[0]:.1%}")

        panels = row.subplots(1, len(filters), sharex=True, sharey=True)
        for axes, (name, settings) in zip(panels, filters.items(), strict=True):
            after = fastlm.sampling_probs(logits, **settings)
            kept = f"keeps {int(after.count_nonzero()):,} of {len(after):,}"
            axes.barh(range(SHOWN), before.tolist(), color="lightgray", label="the model's own")
            axes.barh(range(SHOWN), after[likeliest].tolist(), height=0.4, label="as sampled")
            axes.set(title=f"{name}\n{kept}", xlabel="probability")
            common.say(f"  {name}: {kept}, the likeliest at {after.max():.1%}")
        panels[0].set_yticks(range(SHOWN), words, parse_math=False)
        panels[0].invert_yaxis()
        panels[-1].legend(loc="lower right")
    figure.savefig(options.output, dpi=120)
    common.say(f"saved {options.output}")


if __name__ == "__main__":
    common.run(main)
