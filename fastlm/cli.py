"""The `fastlm` command. Results go to stdout; progress, statistics and errors go to stderr."""

import argparse
import contextlib
import gc
import io
import json
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
from tqdm import tqdm

from fastlm import __version__, backends
from fastlm.bench.options import add_options
from fastlm.generation import Chunk, Generator
from fastlm.generation.generator import Prompt
from fastlm.generation.request import DEFAULT_NEW_TOKENS, check_option
from fastlm.generation.results import join
from fastlm.models.checkpoint import decode_text, read_text
from fastlm.models.weights import DTYPES
from fastlm.prompt_file import OPTIONS, read_entries

DEFAULT_CONTEXT = 1024
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# A shell's status for a process that a signal ended.
INTERRUPTED = 128 + 2
PIPE_CLOSED = 128 + 13

# Models, checkpoints and prompts must not steer the terminal, so control characters are spelled out.
CONTROLS: dict[int, str | None] = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"
} | {ord("\r"): None}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if argv is None:
        gc.freeze()  # each full collection would walk all of torch's objects, for a tenth of a second
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _report(f"warning: {message}")
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        _write("\n", sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        _report(f"error: {str(error) or type(error).__name__}")
        return 1


def _generate(arguments: argparse.Namespace) -> None:
    options = _options(arguments)
    if arguments.prompts is not None:
        return _generate_all(arguments, options)
    if arguments.logprobs or arguments.format:
        raise ValueError("--logprobs and --format go with --prompts")
    prompt = _read_input("-") if arguments.prompt == "-" else arguments.prompt
    _answer(_load(arguments), prompt, options)


def _generate_all(arguments: argparse.Namespace, options: Any) -> None:
    """Checks every line first, and then writes each result as a line of JSON when it is ready."""
    file = arguments.prompts
    source = "the standard input" if file == "-" else file
    is_json = arguments.format == "jsonl" if arguments.format else file.lower().endswith(JSON_SUFFIXES)
    entries = read_entries(_read_input(file), source, is_json)
    if others := sorted(
        {name for entry in entries for name in entry.fields} - {"prompt", "messages", *OPTIONS}
    ):
        _report(f"these fields are no options, and are only copied to the results: {', '.join(others)}")
    generator = _load(arguments)
    prompts = []
    columns: Any = {name: [] for name in OPTIONS}
    for index, (line, fields) in enumerate(entries):
        own = options | {"seed": None if arguments.seed is None else arguments.seed + index}
        own |= {name: fields[name] for name in OPTIONS if fields.get(name) is not None}
        try:
            own = {name: check_option(name, value) for name, value in own.items()}
            prompts.append(
                generator.chat_prompt(fields["messages"]) if "messages" in fields else fields["prompt"]
            )
            generator.stream(prompts[-1], **own)  # which checks, and computes nothing until it is read
        except (TypeError, ValueError) as error:
            raise ValueError(f"{source}, line {line}: {error}") from error
        for name in OPTIONS:
            columns[name].append(own[name])

    start, tokens = time.perf_counter(), 0
    chunks: dict[int, list[Chunk]] = {}
    stream = generator.stream(prompts, **columns)
    with (
        contextlib.closing(stream),
        tqdm(total=len(entries), unit="prompt", disable=None, leave=False) as bar,
    ):
        for chunk in stream:
            chunks.setdefault(chunk.index, []).append(chunk)
            if chunk.finish_reason:
                completion = join(chunks.pop(chunk.index))
                line, fields = entries[chunk.index]
                result = {"line": line, "input": fields, **completion._asdict(), **vars(completion)}
                with bar.external_write_mode():
                    _write(json.dumps(result) + "\n", sys.stdout)
                bar.update()
                tokens += len(completion.token_ids)
    rate = tokens / (time.perf_counter() - start)
    _report(f"{len(entries):,} prompts, {tokens:,} tokens, {rate:,.1f} tokens/s, {_active(generator)}")


def _chat(arguments: argparse.Namespace) -> None:
    options = _options(arguments)
    message = _read_input("-") if arguments.message == "-" else arguments.message
    generator = _load(arguments)
    history = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]

    def reply(text: str) -> None:
        history.append({"role": "user", "content": text})
        answer = _answer(generator, generator.chat_prompt(history), options)
        history.append({"role": "assistant", "content": answer})

    if message is not None:
        reply(message)
        return
    generator.chat_prompt([{"role": "user", "content": ""}])  # a model with no template fails before typing
    is_typed = sys.stdin.isatty()
    if is_typed:
        _report("type a message and press Enter; Ctrl-D ends the conversation")
    while True:
        if is_typed:
            _write("> ", sys.stderr)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            reply(line.strip())


def _perplexity(arguments: argparse.Namespace) -> None:
    text = _read_input(arguments.file)
    generator = _load(arguments)
    assert generator.tokenizer is not None
    tokens = generator.tokenizer.encode(text, add_special_tokens=False)[: arguments.max_tokens]
    context = arguments.context or min(DEFAULT_CONTEXT, generator.config.context)

    def progress(done: int, total: int) -> None:
        _write(f"{done:,} of {total:,} tokens", sys.stderr)
        print(end="\r", file=sys.stderr, flush=True)

    start = time.perf_counter()
    value = generator.perplexity(tokens, context, progress=progress if sys.stderr.isatty() else None)
    rate = len(tokens) / (time.perf_counter() - start)
    _report(f"{len(tokens):,} tokens in windows of {context:,}, {rate:,.0f} tokens/s, {_active(generator)}")
    _write(f"{value:.3f}\n", sys.stdout)


def _info(arguments: argparse.Namespace) -> None:
    lines = [
        f"fastlm {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"{platform.system()} on {platform.machine()}, {torch.get_num_threads()} threads",
    ]
    for name in backends.NAMES:
        reason = backends.missing(name)
        lines.append(f"{name:<10} {f'not available: {reason}' if reason else _describe(name)}")
    _write("\n".join(lines) + "\n", sys.stdout)


def _check(arguments: argparse.Namespace) -> int:
    from fastlm.validation import run_checks

    passed = failed = 0
    for result in run_checks():
        passed += result.passed
        failed += not result.passed
        name = f"{result.backend} {result.operation} {result.case}"
        if not result.passed:
            _write(f"FAILED {name}: {result.detail}\n", sys.stdout)
        elif arguments.verbose:
            _write(f"ok     {name}\n", sys.stdout)
        elif sys.stderr.isatty():
            print(f"{passed + failed} checked", end="\r", file=sys.stderr, flush=True)
    if not passed + failed:
        raise RuntimeError("no kernel can run here, so nothing was checked; `fastlm info` says why")
    _write(f"{passed} checks passed, {failed} failed\n", sys.stdout)
    return 1 if failed else 0


def _bench(arguments: argparse.Namespace) -> int:
    from fastlm.bench.run import run

    return run(arguments)


def _load(arguments: argparse.Namespace) -> Generator:
    if sys.stderr.isatty():
        _report(f"loading {arguments.model}")
    return Generator.from_pretrained(
        arguments.model,
        arguments.dtype,
        arguments.device,
        cache_bytes=arguments.cache_mib and arguments.cache_mib << 20,
    )


def _options(arguments: argparse.Namespace) -> Any:
    """Checked here too, so that a mistake shows before the model is downloaded."""
    return {name: check_option(name, getattr(arguments, name, None)) for name in OPTIONS}


def _answer(generator: Generator, prompt: Prompt, options: Any) -> str:
    """Streams the completion and then its statistics."""
    pieces = []
    times = [time.perf_counter()]
    with contextlib.closing(generator.stream(prompt, **options)) as stream:
        for chunk in stream:
            times += [time.perf_counter()] * len(chunk.token_ids)
            pieces.append(chunk.text)
            _write(chunk.text, sys.stdout)
    _write("\n", sys.stdout)
    count = len(times) - 1
    facts = [f"{count} token{'' if count == 1 else 's'}"]
    if count > 1:
        facts.append(f"{(count - 1) / (times[-1] - times[1]):.1f} tokens/s")
    if count:
        facts.append(f"the first after {times[1] - times[0]:.2f} s")
    _report(", ".join([*facts, _active(generator)]))
    if chunk.finish_reason == "length":
        _report("stopped at --max-new-tokens")
    elif chunk.finish_reason == "context":
        _report(f"stopped at the end of the model's context of {generator.config.context} tokens")
    return "".join(pieces)


def _active(generator: Generator) -> str:
    names = backends.candidates(torch.empty(0, dtype=generator.dtype, device=generator.device))
    described = " and ".join(f"{name} ({_describe(name)})" for name in names or ("reference",))
    return f"{str(generator.dtype).removeprefix('torch.')}, back end {described}"


def _describe(backend: str) -> str:
    return "plain PyTorch" if backend == "reference" else backends.load(backend).describe()


def _read_input(file: str) -> str:
    return (
        decode_text(sys.stdin.buffer.read(), "the standard input") if file == "-" else read_text(Path(file))
    )


def _write(text: str, stream: TextIO) -> None:
    print(text.translate(CONTROLS), end="", file=stream, flush=True)


def _report(message: str) -> None:
    _write(f"fastlm: {' '.join(message.splitlines())}\n", sys.stderr)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _report(f"error: {message} (see {self.prog} --help)")
        self.exit(2)


def _two_or_more(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"got {text!r}; expected an integer of at least 2")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    model = _Parser(add_help=False)
    add = model.add_argument
    add(
        "--model", required=True, metavar="NAME_OR_FOLDER", help="a name on the Hugging Face hub, or a folder"
    )
    add("--dtype", choices=DTYPES, help="default: the checkpoint's own")
    add("--device", help="such as cpu or cuda:1; default: the GPU if there is one")
    add("--cache-mib", type=_two_or_more, metavar="N", help="the KV cache's budget; default: half the memory")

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
        name = run.__name__.removeprefix("_")
        subparser = commands.add_parser(name, help=summary, description=summary, parents=parents)
        subparser.set_defaults(run=run)
        return subparser

    generate = command(_generate, "continue a prompt, or each one of a file", model, sampling)
    add = generate.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", help="the text to continue, or - to read it from the standard input")
    add("--prompts", metavar="FILE", help="a prompt a line, or JSON Lines; the results are JSON Lines")
    add = generate.add_argument
    add("--format", choices=("lines", "jsonl"), help="of that file; default: jsonl if its name says so")
    add("--logprobs", action="store_true", help="add each token's log-probability to the results")
    add = command(_chat, "answer a message, or hold a conversation", model, sampling).add_argument
    add(
        "message", nargs="?", help="one message, or - to read it from the standard input; default: one a line"
    )
    add("--system", metavar="TEXT", help="the system message")
    add = command(_perplexity, "measure the model's perplexity on a text", model).add_argument
    add("file", help="a UTF-8 text file, or - for the standard input")
    add("--context", type=_two_or_more, metavar="N", help=f"tokens in a window; default: {DEFAULT_CONTEXT}")
    add("--max-tokens", type=_two_or_more, metavar="N", help="use only the text's first N tokens")
    command(_info, "show which back ends are active, and why the others are not")
    add = command(_check, "validate every kernel against the reference on this machine").add_argument
    add("--verbose", action="store_true", help="list the checks that pass too")
    add = command(_bench, "time fastlm against torch on this machine").add_argument
    add_options(add, "quick")
    add("-k", metavar="REGEX", default="", help="run the cases whose title it is found in")
    add("--list", action="store_true", help="print the titles and run nothing")
    add("--json", metavar="FILE", type=Path, help="also write the results here, case by case")
    add("--plot", metavar="FILE", type=Path, help="also draw the ratios, as .png, .svg or .pdf")
    add("--warm", metavar="N", type=int, default=0, help="first fill the compilers' caches in N processes")
    return parser
