"""The commands and their options."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from fastlm.bench.options import add_options
from fastlm.cli.kernel_commands import bench, check, info
from fastlm.cli.model_commands import DEFAULT_CONTEXT, chat, generate, perplexity
from fastlm.cli.terminal import report
from fastlm.generation.request import DEFAULT_NEW_TOKENS
from fastlm.models.weights import DTYPES


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        report(f"error: {message} (see {self.prog} --help)")
        self.exit(2)


def at_least(least: int) -> Callable[[str], int]:
    """The `type` of an integer option."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"got {text!r}; expected an integer of at least {least}")
        return int(text)

    return parse


def build_parser() -> argparse.ArgumentParser:
    model = _Parser(add_help=False)
    add = model.add_argument
    add(
        "--model", required=True, metavar="NAME_OR_FOLDER", help="a name on the Hugging Face hub, or a folder"
    )
    add("--dtype", choices=DTYPES, help="default: the checkpoint's own")
    add("--device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add("--cache-mib", type=at_least(1), metavar="N", help="the KV cache's budget; default: half the memory")

    sampling = _Parser(add_help=False)
    add = sampling.add_argument_group("sampling", "What is left out comes from the checkpoint.").add_argument
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {DEFAULT_NEW_TOKENS}")
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that hold this much probability")
    add("--min-p", type=float, metavar="P", help="keep the tokens at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, discourages tokens already seen")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")

    parser = _Parser(prog="fastlm", description="Run language models on fastlm's kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], int | None], summary: str, *parents: _Parser
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(run.__name__, help=summary, description=summary, parents=parents)
        subparser.set_defaults(run=run)
        return subparser

    subparser = command(generate, "continue a prompt, or each one of a file", model, sampling)
    add = subparser.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", help="the text to continue, or - to read it from the standard input")
    add("--prompts", metavar="FILE", help="a prompt a line, or JSON Lines; the results are JSON Lines")
    add = subparser.add_argument
    add("--format", choices=("lines", "jsonl"), help="of that file; default: jsonl if its name says so")
    add("--logprobs", action="store_true", help="add each token's log-probability to the results")
    add = command(chat, "answer a message, or hold a conversation", model, sampling).add_argument
    add(
        "message", nargs="?", help="one message, or - to read it from the standard input; default: one a line"
    )
    add("--system", metavar="TEXT", help="the system message")
    add = command(perplexity, "measure the model's perplexity on a text", model).add_argument
    add("file", help="a UTF-8 text file, or - for the standard input")
    add("--context", type=at_least(2), metavar="N", help=f"tokens in a window; default: {DEFAULT_CONTEXT}")
    add("--max-tokens", type=at_least(2), metavar="N", help="use only the text's first N tokens")
    command(info, "show which back ends are active, and why the others are not")
    add = command(check, "validate every kernel against the reference on this machine").add_argument
    add("--verbose", action="store_true", help="list the checks that pass too")
    add = command(bench, "time fastlm against torch on this machine").add_argument
    add_options(add, "quick")
    add("-k", metavar="REGEX", default="", help="run the cases whose title it is found in")
    add("--list", action="store_true", help="print the titles and run nothing")
    add("--json", metavar="FILE", type=Path, help="also write the results here, case by case")
    add("--plot", metavar="FILE", type=Path, help="also draw the ratios, as .png, .svg or .pdf")
    add("--warm", metavar="N", type=int, default=0, help="first fill the compilers' caches in N processes")
    return parser
