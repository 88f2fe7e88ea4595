"""What every example shares: its command line, safe printing and a tidy end."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from tqdm import tqdm

from fastlm.cli.parser import at_least
from fastlm.cli.terminal import CONTROLS, INTERRUPTED
from fastlm.models.weights import usable_device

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


def progress(items: Sequence[Any], unit: str, **options: Any) -> Any:
    """A bar on a terminal, and nothing in a log."""
    return tqdm(items, unit=unit, leave=False, disable=None if IS_FIRST_PROCESS else True, **options)


count = at_least(1)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a number above 0")
    return float(text)


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        has_default = action.nargs != 0 and action.default not in (None, [], argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


def command_line(description: str | None, model: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=_Help)
    if model:
        parser.add_argument("--model", default=model, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    return parser


def add_column_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text-column", default="text", help="its name in the CSV file's header")
    parser.add_argument("--label-column", default="label", help="likewise")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    options = parser.parse_intermixed_args(argv)
    options.device = usable_device(options.device)
    torch.manual_seed(getattr(options, "seed", 0))
    return options
