"""The commands that run a model."""

import argparse
import contextlib
import io
import json
import sys
import time
from typing import Any

import torch
from tqdm import tqdm

from fastlm import backends
from fastlm.cli.kernel_commands import describe
from fastlm.cli.prompt_file import OPTIONS, PromptFile
from fastlm.cli.terminal import read_input, report, show_progress, write
from fastlm.generation import Chunk, Generator
from fastlm.generation.generator import Prompt
from fastlm.generation.request import check_option
from fastlm.generation.results import join

DEFAULT_CONTEXT = 1024


def generate(arguments: argparse.Namespace) -> None:
    options = _options(arguments)
    if arguments.prompts is not None:
        return _generate_all(arguments, options)
    if arguments.logprobs or arguments.format:
        raise ValueError("--logprobs and --format go with --prompts")
    prompt = read_input("-") if arguments.prompt == "-" else arguments.prompt
    _answer(_load(arguments), prompt, options)


def _generate_all(arguments: argparse.Namespace, options: Any) -> None:
    """Checks every line first, and then writes each result as a line of JSON when it is ready."""
    file = PromptFile(arguments.prompts, arguments.format, options)
    if others := file.other_fields():
        report(f"these fields are no options, and are only copied to the results: {', '.join(others)}")
    generator = _load(arguments)
    stream = file.stream(generator)

    start, tokens = time.perf_counter(), 0
    chunks: dict[int, list[Chunk]] = {}
    with (
        contextlib.closing(stream),
        tqdm(total=len(file.entries), unit="prompt", disable=None, leave=False) as bar,
    ):
        for chunk in stream:
            chunks.setdefault(chunk.index, []).append(chunk)
            if chunk.finish_reason:
                completion = join(chunks.pop(chunk.index))
                line, fields, _ = file.entries[chunk.index]
                result = {"line": line, "input": fields, **completion._asdict(), **vars(completion)}
                with bar.external_write_mode():
                    write(json.dumps(result) + "\n", sys.stdout)
                bar.update()
                tokens += len(completion.token_ids)
    rate = tokens / (time.perf_counter() - start)
    report(f"{len(file.entries):,} prompts, {tokens:,} tokens, {rate:,.1f} tokens/s, {_active(generator)}")


def chat(arguments: argparse.Namespace) -> None:
    options = _options(arguments)
    message = read_input("-") if arguments.message == "-" else arguments.message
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
        report("type a message and press Enter; Ctrl-D ends the conversation")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", newline=None)  # as any other file is read
    while True:
        if is_typed:
            write("> ", sys.stderr)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            reply(line.strip())


def perplexity(arguments: argparse.Namespace) -> None:
    text = read_input(arguments.file)
    generator = _load(arguments)
    assert generator.tokenizer is not None
    tokens = generator.tokenizer.encode(text, add_special_tokens=False)[: arguments.max_tokens]
    context = arguments.context or min(DEFAULT_CONTEXT, generator.config.context)

    def progress(done: int, total: int) -> None:
        show_progress(f"{done:,} of {total:,} tokens")

    start = time.perf_counter()
    value = generator.perplexity(tokens, context, progress=progress)
    rate = len(tokens) / (time.perf_counter() - start)
    report(f"{len(tokens):,} tokens in windows of {context:,}, {rate:,.0f} tokens/s, {_active(generator)}")
    write(f"{value:.3f}\n", sys.stdout)


def _load(arguments: argparse.Namespace) -> Generator:
    if sys.stderr.isatty():
        report(f"loading {arguments.model}")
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
            write(chunk.text, sys.stdout)
    write("\n", sys.stdout)
    count = len(times) - 1
    facts = [f"{count} token{'' if count == 1 else 's'}"]
    if count > 1:
        facts.append(f"{(count - 1) / (times[-1] - times[1]):.1f} tokens/s")
    if count:
        facts.append(f"the first after {times[1] - times[0]:.2f} s")
    report(", ".join([*facts, _active(generator)]))
    if chunk.finish_reason == "length":
        report("stopped at --max-new-tokens")
    elif chunk.finish_reason == "context":
        report(f"stopped at the end of the model's context of {generator.config.context} tokens")
    return "".join(pieces)


def _active(generator: Generator) -> str:
    names = backends.candidates(torch.empty(0, dtype=generator.dtype, device=generator.device))
    described = " and ".join(f"{name} ({describe(name)})" for name in names or ("reference",))
    return f"{str(generator.dtype).removeprefix('torch.')}, back end {described}"
