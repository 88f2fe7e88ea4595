"""Fine-tunes a pretrained language model, in all its parameters or through LoRA.

    python examples/finetune.py book.txt --output runs/tuned
    python examples/finetune.py examples/data/instructions.jsonl --lora 8 --output runs/tuned

A text file is learned token by token. JSON Lines of {"prompt": ..., "response": ...} are instructions: only
the responses count in the loss. A tenth of the data is held out, and the result loads in fastlm.Generator.
"""

import argparse
import math
import random
import statistics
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
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import fastlm
from fastlm.cli.prompt_file import JSON_SUFFIXES
from fastlm.models import Config
from fastlm.models.checkpoint import Checkpoint
from fastlm.models.transformer import IGNORED_LABEL

Example = tuple[Tensor, int]  # token ids, and how many at their start are given and not learned


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """A chat model gets a user's turn, and any other model the prompt and a newline."""
    if not tokenizer.chat_template:
        return tokenizer.encode(prompt + "\n")
    turn = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)


def instructions(path: Path, tokenizer: Any, context: int) -> list[Example]:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]  # so that it learns to stop
    examples = []
    for line, (prompt, response) in files.read_pairs(path).items():
        given = prompt_ids(tokenizer, prompt)
        ids = given + tokenizer.encode(response, add_special_tokens=False) + end
        if len(ids) > context:
            raise ValueError(f"{path}, line {line}: {len(ids)} tokens, and --context is {context}")
        examples.append((torch.tensor(ids), len(given)))
    random.Random(0).shuffle(examples)
    return examples


def passages(path: Path, tokenizer: Any, context: int) -> list[Example]:
    tokens = torch.tensor(tokenizer.encode(files.read_prose(path), add_special_tokens=False, verbose=False))
    return [(ids, 1) for ids in tokens.split(context) if len(ids) > 1]


def collate(examples: Sequence[Example], device: torch.device) -> dict[str, Tensor]:
    ids = pad_sequence([ids for ids, _ in examples], batch_first=True)
    lengths, given = torch.tensor([(len(ids), given) for ids, given in examples]).T[:, :, None]
    columns = torch.arange(ids.shape[1])
    labels = ids.masked_fill((columns < given) | (columns >= lengths), IGNORED_LABEL)
    batch = {"input_ids": ids, "attention_mask": (columns < lengths).long(), "labels": labels}
    return {name: value.to(device) for name, value in batch.items()}


@torch.no_grad()
def perplexity(model: nn.Module, examples: Sequence[Example], options: argparse.Namespace) -> float:
    losses = [
        model(**collate([each], options.device)).loss.item() for each in common.progress(examples, "text")
    ]
    return math.exp(statistics.fmean(losses, [len(ids) - given for ids, given in examples]))


def with_lora(options: argparse.Namespace) -> Any:
    """peft freezes the model and adds two thin matrices to each linear layer."""
    import peft

    model = checkpoints.load_patched(transformers.AutoModelForCausalLM, options)
    is_gpt2 = model.config.model_type == "gpt2"  # which stores its matrices transposed
    lora = peft.LoraConfig(
        r=options.lora, lora_alpha=2 * options.lora, target_modules="all-linear", fan_in_fan_out=is_gpt2
    )
    return peft.get_peft_model(model, lora).eval()


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("data", type=Path, help="UTF-8 text, or JSON Lines if the name ends in .jsonl, .ndjson or .json")
    add("--output", type=Path, required=True, help="the checkpoint's folder")
    add("--lora", type=common.count, metavar="RANK", help="train adapters at a rate of 5e-4, not all at 5e-5")
    add("--context", type=common.count, default=256, help="the most tokens in a sequence")
    trainer.add_options(parser, steps=40, batch_size=4, learning_rate=None)
    options = common.parse(parser, argv)
    options.learning_rate = options.learning_rate or (5e-4 if options.lora else 5e-5)

    # A model that the Generator could not load is refused now, not after training.
    config = Config.from_dict(Checkpoint(options.model).settings("config.json").values)
    tokenizer = checkpoints.load_tokenizer(options.model)
    read = instructions if options.data.suffix.lower() in JSON_SUFFIXES else passages
    training, held_out = corpus.hold_out(read(options.data, tokenizer, min(options.context, config.context)))
    if not training:
        raise ValueError(
            f"{options.data} is too short: expected two instructions, or more than --context tokens"
        )
    held_out = held_out[:64]
    checkpoints.check_output(options.output)

    if options.lora:
        model = with_lora(options)
    else:
        model = fastlm.Transformer.from_pretrained(options.model, torch.float32, options.device)
    trained = sum(value.numel() for value in model.parameters() if value.requires_grad)
    common.say(f"training {trained:,} parameters on {len(training):,} sequences")
    common.say(f"held-out perplexity before: {perplexity(model, held_out, options):.2f}")

    def batch_loss(rng: random.Random) -> Tensor:
        return model(**collate(rng.choices(training, k=options.batch_size), options.device)).loss

    list(trainer.train(model, batch_loss, options))
    common.say(f"held-out perplexity after: {perplexity(model, held_out, options):.2f}")
    if options.lora:
        model = model.merge_and_unload()  # which adds each adapter into its layer's weight
    checkpoints.save(options.output, model, tokenizer)

    generator = fastlm.Generator.from_pretrained(options.output, device=options.device)
    for ids, given in held_out[:3]:
        prompt = ids[: given if read is instructions else 12].tolist()
        common.say(f"\n[{tokenizer.decode(prompt)}]{generator.generate(prompt, max_new_tokens=48).text}")


if __name__ == "__main__":
    common.run(main)
