"""What the examples share: their command lines, safe printing, and one plain training loop."""

import argparse
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from tqdm import tqdm

import fastlm
from fastlm.cli.parser import at_least
from fastlm.cli.terminal import CONTROLS, INTERRUPTED
from fastlm.models import staged_checkpoint
from fastlm.models.checkpoint import Checkpoint
from fastlm.models.weights import usable_device

Item = TypeVar("Item")

START, END = "<|start|>", "<|end|>"
IS_FIRST_PROCESS = os.environ.get("RANK", "0") == "0"  # torchrun sets RANK


def run(main: Callable[[], None]) -> None:
    """Ends with a message, not a traceback, on a mistake in the user's files or options."""
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except (ValueError, OSError, RuntimeError, MemoryError, SafetensorError) as error:
        sys.exit(f"error: {error}".translate(CONTROLS))


def say(text: str) -> None:
    """Prints with control characters spelled out, so that no model or file can steer the terminal."""
    if IS_FIRST_PROCESS:
        encoding = sys.stdout.encoding
        tqdm.write(text.translate(CONTROLS).encode(encoding, "backslashreplace").decode(encoding))


def progress(items: Sequence[Item], unit: str, **options: Any) -> Any:
    """A bar on a terminal, and nothing in a log."""
    return tqdm(items, unit=unit, leave=False, disable=None if IS_FIRST_PROCESS else True, **options)


count = at_least(1)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a number above 0")
    return float(text)


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        has_default = action.nargs != 0 and action.default not in (None, [])
        return f"{action.help} (default: %(default)s)" if has_default else action.help


def command_line(description: str | None, model: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=_Help)
    if model:
        parser.add_argument("--model", default=model, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    return parser


def add_training_options(
    parser: argparse.ArgumentParser, steps: int, batch_size: int, learning_rate: float | None
) -> None:
    add = parser.add_argument
    add("--steps", type=count, default=steps, help="of the optimiser")
    add("--batch-size", type=count, default=batch_size, help="sequences in a step")
    add("--learning-rate", type=positive, default=learning_rate, help="at its peak")
    add("--bfloat16", action="store_true", help="train under autocast; the weights stay float32")
    add("--seed", type=int, default=0, help="makes a run repeatable")


def add_column_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text-column", default="text", help="its name in the CSV file's header")
    parser.add_argument("--label-column", default="label", help="likewise")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    options = parser.parse_intermixed_args(argv)
    options.device = usable_device(options.device)
    torch.manual_seed(getattr(options, "seed", 0))
    return options


def load_tokenizer(name: str) -> Any:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if not any(map(Checkpoint(name).find, ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model"))):
        raise FileNotFoundError(f"{name} has no tokenizer")  # transformers would make an empty one
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_patched(auto_class: Any, options: argparse.Namespace, **settings: Any) -> Any:
    """A model of transformers, on fastlm's kernels. Pickles and a checkpoint's own code are refused."""
    import transformers

    # Its report would print the checkpoint's own names unescaped, so the part that matters is printed here.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model, report = auto_class.from_pretrained(
            options.model,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **settings,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        say(f"not in the checkpoint, so random: {', '.join(sorted(report['missing_keys']))}")
    say(str(fastlm.patch(model.to(options.device))))
    return model


def check_output(folder: Path) -> None:
    """A folder that cannot take a checkpoint should fail before the training, not after it."""
    with staged_checkpoint(folder):
        pass


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    with staged_checkpoint(folder) as stage:
        model.save_pretrained(stage)
        tokenizer.save_pretrained(stage)
    say(f"saved in {folder}")


def train_tokenizer(texts: Sequence[str], vocab_size: int) -> tokenizers.Tokenizer:
    """Byte-pair encoding over bytes, so that no text is unknown to it. START is token 0 and END token 1."""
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


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """Weight decay is for matrices, not for biases and norms."""
    trained = [value for value in model.parameters() if value.requires_grad]
    groups = [
        {"params": [value for value in trained if value.dim() > 1], "weight_decay": 0.1},
        {"params": [value for value in trained if value.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def train(
    model: nn.Module,
    batch_loss: Callable[[random.Random], Tensor],
    options: argparse.Namespace,
    optimizer: torch.optim.Optimizer | None = None,
    start: int = 0,
) -> Iterator[float]:
    """Yields each step's loss. `batch_loss` draws a batch with the generator that it is given.

    The batch, the dropout and the learning rate follow from the step's number, so a run can be taken up at
    any `start` with nothing but the weights and the optimiser's state.
    """
    optimizer = optimizer or adamw(model)
    with progress(range(start, options.steps), "step", initial=start, total=options.steps) as bar:
        for step in bar:
            rng = random.Random(f"{options.seed} {step}")
            torch.manual_seed(rng.getrandbits(31) + int(os.environ.get("RANK", 0)))
            warm_up = min(1.0, 20 * (step + 1) / options.steps)
            decay = 0.55 + 0.45 * math.cos(math.pi * step / options.steps)
            for group in optimizer.param_groups:
                group["lr"] = options.learning_rate * warm_up * decay

            model.train()
            with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bfloat16):
                loss = batch_loss(rng)
            loss.backward()
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise ValueError(f"training diverged at step {step + 1}; lower --learning-rate")
            optimizer.step()
            optimizer.zero_grad()
            model.eval()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            yield loss.item()
