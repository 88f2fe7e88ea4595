"""Trains a subword tokenizer and a small GPT on a text file, by next-token cross-entropy.

    python examples/pretrain.py book.txt --output runs/book
    torchrun --standalone --nproc-per-node 2 examples/pretrain.py book.txt --output runs/book

The output folder gets a Hugging Face checkpoint and loss.png. Run the same command again to resume: the
result is, bit for bit, that of a run which was never interrupted.
"""

import argparse
import hashlib
import math
import os
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
import corpus
import files
import tokenizers
import torch
import trainer
from safetensors.torch import load_file, save_file
from torch import Tensor, distributed, nn

import fastlm
from fastlm.models import Config, staged_checkpoint
from fastlm.models.checkpoint import read_settings
from fastlm.models.config import POSITIONS
from fastlm.models.saving import write_json

# These may change when a run is resumed.
FREE_OPTIONS = ("text", "output", "device", "steps", "save_every", "prompt")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = common.command_line(__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file; its last tenth is held out")
    add("--output", type=Path, required=True, help="the checkpoint's folder")
    add("--documents", action="store_true", help="each line is a document, and attends only to itself")
    add("--vocab-size", type=common.count, default=2048, help="the most tokens in the tokenizer")
    add("--width", type=common.count, default=128, help="of the hidden state")
    add("--layers", type=common.count, default=4, help="transformer blocks")
    add("--heads", type=common.count, default=4, help="of attention")
    add("--context", type=common.count, default=128, help="tokens in a sequence")
    add("--positions", choices=POSITIONS, default="rotary", help="rotary makes a Llama, the others a GPT-2")
    add("--dropout", type=float, default=0.1, help="on embeddings, attention weights and residuals")
    add("--save-every", type=common.count, default=100, help="steps between validations and checkpoints")
    add("--prompt", help="the samples' start (default: the first held-out words)")
    trainer.add_options(parser, steps=800, batch_size=16, learning_rate=3e-3)
    return common.parse(parser, argv)


def split(text: str, as_documents: bool) -> Sequence[Sequence[str]]:
    """The lines to train on, and those held out. Prose keeps its line ends, and may be cut inside a line."""
    if as_documents:
        return corpus.hold_out(text.split("\n"))
    return ["".join(part).splitlines(keepends=True) for part in corpus.hold_out(text)]


def encode(tokenizer: tokenizers.Tokenizer, lines: Sequence[str], as_documents: bool) -> Tensor:
    tokenizer.encode_special_tokens = True  # text that spells START stays text
    tokens = []
    for encoding in tokenizer.encode_batch(lines):
        tokens += [corpus.START_ID, *encoding.ids, corpus.END_ID] if as_documents else encoding.ids
    return torch.tensor(tokens)


def loss_of(model: nn.Module, ids: Tensor, options: argparse.Namespace) -> Tensor:
    """The model shifts the labels itself. Positions that restart at 0 keep packed documents apart."""
    ids = ids.to(options.device)
    if not options.documents:
        return model(ids, labels=ids).loss
    columns = torch.arange(ids.shape[1], device=ids.device)
    document_starts = torch.where(ids == corpus.START_ID, columns, 0).cummax(1).values
    return model(ids, position_ids=columns - document_starts, labels=ids).loss


@torch.no_grad()
def validation_loss(model: nn.Module, windows: Tensor, options: argparse.Namespace) -> float:
    batches = windows.split(options.batch_size)
    predicted = [int((ids[:, 1:] != corpus.START_ID).sum()) for ids in batches]
    losses = [loss_of(model, ids, options).item() for ids in batches]
    return statistics.fmean(losses, predicted)


def save(
    folder: Path,
    model: fastlm.Transformer,
    tokenizer: tokenizers.Tokenizer,
    optimizer: torch.optim.Optimizer,
    record: dict[str, Any],
) -> None:
    """All the files change at once, so a kill never leaves one step's weights with another's optimiser."""
    state = optimizer.state_dict()["state"]
    moments = {f"{index}.{name}": value for index in state for name, value in state[index].items()}
    tokens = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": corpus.START,
        "eos_token": corpus.END,
    }
    with staged_checkpoint(folder) as stage:
        model.save_pretrained(stage)
        tokenizer.save(str(stage / "tokenizer.json"))
        write_json(stage / "tokenizer_config.json", tokens)
        save_file(moments, stage / "optimizer.safetensors")
        write_json(stage / "training.json", record)


def begin(parts: Sequence[Sequence[str]], settings: dict[str, Any], options: argparse.Namespace) -> None:
    """Saves step 0, so that starting and resuming are one path, for every process."""
    if (options.output / "config.json").exists():
        raise FileExistsError(f"{options.output} holds a model that this script did not train; use another")
    tokenizer = corpus.train_tokenizer(parts[0], options.vocab_size)
    for name, lines in zip(("training", "held-out"), parts, strict=True):
        corpus.cut_windows(encode(tokenizer, lines, options.documents), options.context, name)
    config = Config.create(
        vocab_size=tokenizer.get_vocab_size(),
        **{name: settings[name] for name in ("width", "layers", "heads", "context", "positions", "dropout")},
        bos_token_ids=(corpus.START_ID,),
        eos_token_ids=(corpus.END_ID,),
    )
    model = fastlm.Transformer(config)
    save(options.output, model, tokenizer, trainer.adamw(model), {**settings, "losses": [], "validation": []})


def resume(model: nn.Module, folder: Path) -> torch.optim.Optimizer:
    optimizer = trainer.adamw(model)
    state = optimizer.state_dict()
    for key, value in load_file(folder / "optimizer.safetensors").items():
        index, name = key.split(".")
        state["state"].setdefault(int(index), {})[name] = value.clone()
    optimizer.load_state_dict(state)
    return optimizer


def plot(record: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only the first process draws

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(record["losses"]) + 1), record["losses"], linewidth=0.7, label="training batch")
    axes.plot(*zip(*record["validation"], strict=True), marker="o", label="held-out text")
    axes.set(xlabel="step", ylabel="cross-entropy (nats a token)")
    axes.legend()
    figure.savefig(path, dpi=150)


def pretrain(options: argparse.Namespace, rank: int, processes: int) -> None:
    if options.batch_size % processes:
        raise ValueError(
            f"--batch-size is {options.batch_size}; expected a multiple of {processes} processes"
        )
    text = files.read_prose(options.text)
    parts = split(text, options.documents)
    settings = {name: value for name, value in vars(options).items() if name not in FREE_OPTIONS}
    settings["text's SHA-256"] = hashlib.sha256(text.encode()).hexdigest()
    if rank == 0 and not (options.output / "training.json").exists():
        begin(parts, settings, options)
    if processes > 1:
        distributed.barrier()

    saved = read_settings(options.output / "training.json")
    for name, value in settings.items():
        if saved.get(name) != value:
            raise ValueError(
                f"the run in {options.output} has {saved.get(name)} as its {name.replace('_', '-')}, "
                f"not {value}; repeat its command to resume it, or use another --output"
            )
    record = dict(saved.values)
    model = fastlm.Transformer.from_pretrained(options.output, device=options.device)
    optimizer = resume(model, options.output)
    tokenizer = tokenizers.Tokenizer.from_file(str(options.output / "tokenizer.json"))
    training, held_out = (encode(tokenizer, part, options.documents) for part in parts)
    validation = corpus.cut_windows(held_out, options.context, "held-out")
    start = len(record["losses"])
    parameters = sum(value.numel() for value in model.parameters())
    common.say(f"{parameters:,} parameters, {len(training):,} training tokens, starting at step {start}")

    # Every process draws the same batch and takes its share. The wrapper averages their gradients.
    trained = nn.parallel.DistributedDataParallel(model) if processes > 1 else model

    def batch_loss(rng: random.Random) -> Tensor:
        batch = corpus.random_windows(training, options.context, options.batch_size, rng)
        return loss_of(trained, batch[rank::processes], options)

    if processes > 1:
        # The wrapper's first backward pass sums in another order than the rest, so it must not be a step's.
        batch_loss(random.Random(0)).backward()
        optimizer.zero_grad()
    for step, loss in enumerate(trainer.train(trained, batch_loss, options, optimizer, start), start + 1):
        record["losses"].append(loss)
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            held_out_loss = validation_loss(model, validation, options)
            record["validation"].append((step, held_out_loss))
            save(options.output, model, tokenizer, optimizer, record)
            common.say(f"step {step}: validation perplexity {math.exp(min(held_out_loss, 100)):.1f}")
    if rank == 0:
        plot(record, options.output / "loss.png")
        common.say(f"the model and loss.png are in {options.output}")
        prompt = held_out[: min(8, options.context // 2)].tolist()
        if options.prompt:
            prompt = [corpus.START_ID] * options.documents + tokenizer.encode(options.prompt).ids
        generator = fastlm.Generator(model, tokenizer)
        for sample in generator.generate([prompt] * 3, max_new_tokens=60, top_p=0.9, seed=options.seed):
            common.say(f"\n[{tokenizer.decode(prompt)}]{sample.text}")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    options.output = options.output.expanduser()
    if "RANK" not in os.environ:
        return pretrain(options, rank=0, processes=1)
    if options.device.type == "cuda":
        options.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(options.device)
    distributed.init_process_group("nccl" if options.device.type == "cuda" else "gloo")
    try:
        pretrain(options, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    common.run(main)
