"""The public face of generation: prompts and options in, text out."""

import contextlib
import math
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any, Unpack, overload

import torch

from fastlm.generation import sequence
from fastlm.generation.engine import Engine
from fastlm.generation.request import Defaults, Options, plain
from fastlm.generation.results import Chunk, Completion, Reader, join
from fastlm.generation.scheduler import Scheduler
from fastlm.generation.tokenizer import Message, Tokenizer, check_messages
from fastlm.models import Config, Transformer
from fastlm.models.checkpoint import Checkpoint
from fastlm.ops import checks

Prompt = str | Sequence[int]
Chunks = typing.Generator[Chunk, None, None]

DEFAULT_BATCH_SIZE = 64
SCORED_TOGETHER = 1024  # tokens, of short windows that share their passes over the weights
LONG_TEXT = 1 << 16  # characters; a shorter text is tokenized in milliseconds


class Generator:
    """Generates and scores text with a snapshot of a Transformer. Threads may share one.

    `tokenizer` is one of tokenizers or transformers. Without it, prompts are token ids and the text is empty.
    The prompts of all calls share one batch. Those that do not fit it wait their turn.

    max_batch_size: the most prompts that are decoded together.
    cache_bytes: the KV cache's budget. By default, half of the memory allowed or of a GPU's free memory.
    reuse_prefixes: compute the common start of several prompts once, in one call or over several.
    speculate: on the CPU, check several guessed tokens in a step where text repeats. It changes no token.

    Example:
        generator = fastlm.Generator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(generator.generate("The capital of France is", max_new_tokens=8).text)
    """

    def __init__(
        self,
        model: Transformer,
        tokenizer: Any = None,
        *,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
        cache_bytes: int | None = None,
        reuse_prefixes: bool = True,
        speculate: bool = True,
    ) -> None:
        if not isinstance(model, Transformer):
            raise TypeError(f"model is a {type(model).__name__}; expected a fastlm.Transformer")
        self._batch_size = checks.integer("max_batch_size", max_batch_size, 1)
        if cache_bytes is not None:
            cache_bytes = checks.integer("cache_bytes", cache_bytes, 1)
        self._engine_options = (cache_bytes, bool(reuse_prefixes), bool(speculate))
        self.tokenizer = None if tokenizer is None else Tokenizer.adopt(tokenizer)
        self._model = model
        self.refresh()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        **settings: Any,
    ) -> "Generator":
        """Like Transformer.from_pretrained, with the tokenizer. The weights are held once, packed.

        `settings` are the constructor's keywords.
        """
        checkpoint = Checkpoint(name_or_folder)
        model = Transformer.from_checkpoint(checkpoint, dtype, device, packed=True)
        return cls(model, Tokenizer.from_checkpoint(checkpoint), **settings)

    def refresh(self) -> None:
        """Takes a new snapshot of the model's weights. Streams under way finish on the old one."""
        self._defaults = Defaults(self._model, self.tokenizer)
        with torch.inference_mode(False):
            self._engine = Engine(self._model.packed(), *self._engine_options)
        self._scheduler = Scheduler(self._engine, self._batch_size)

    @property
    def config(self) -> Config:
        return self._engine.model.config

    @property
    def device(self) -> torch.device:
        return self._engine.pool.device

    @property
    def dtype(self) -> torch.dtype:
        return self._engine.pool.dtype

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Unpack[Options]) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Unpack[Options]) -> Completion | list[Completion]:
        """Continues a string or a list of token ids. A list of prompts gives a list of completions.

        max_new_tokens: 256 unless given.
        temperature, top_k, top_p, min_p: as in `fastlm.sample`. What is left out comes from the checkpoint,
            which decodes greedily unless it says otherwise; giving any of them turns sampling on.
        repetition_penalty: above 1, lowers the logit of every token in the prompt or the output so far.
        seed: prompt i gets seed + i. Without one, `torch.manual_seed` governs.
        stop: a string or a list of them, at the first of which the text ends.
        ignore_eos: go on past the model's end tokens.
        logprobs: fill the result's `logprobs`, from the model's own distribution, as `score` does.
        logits_processors: functions (ids [1, length], logits [1, vocabulary]) -> logits, as in transformers.
            They run after the repetition penalty and before the temperature.

        With a list of prompts, each option may be a list too; for `stop` and `logits_processors`, that is a
        list of lists.
        """
        prompt = plain(prompt)
        chunks: list[list[Chunk]] = [[] for _ in range(len(prompt) if _is_batch(prompt) else 1)]
        with contextlib.closing(self.stream(prompt, **options)) as stream:
            for chunk in stream:
                chunks[chunk.index].append(chunk)
        completions = [join(each) for each in chunks]
        return completions if _is_batch(prompt) else completions[0]

    def stream(self, prompt: Prompt | Sequence[Prompt], **options: Unpack[Options]) -> Chunks:
        """`generate`, a Chunk a token. Arguments are checked at once, and closing frees the cache.

        Example:
            for chunk in generator.stream("Once upon a time", top_p=0.9):
                print(chunk.text, end="", flush=True)
        """
        prompt = plain(prompt)
        is_batch = _is_batch(prompt)
        if is_batch:
            prompts = [self._prompt_ids(each, f"prompt {index}") for index, each in enumerate(prompt)]
        else:
            prompts = [self._prompt_ids(prompt, "the prompt")]
        sequences = [
            sequence.Sequence(
                f"prompt {index}" if is_batch else "the prompt", index, request, self.config.context
            )
            for index, request in enumerate(self._defaults.requests(prompts, options, is_batch))
        ]
        for each in sequences:
            self._scheduler.check_fits(each)
        return _chunks(self._scheduler, sequences, self.tokenizer)

    @overload
    def chat(self, messages: Sequence[Message], **options: Unpack[Options]) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **options: Unpack[Options]) -> list[Completion]: ...
    def chat(self, messages: Any, **options: Unpack[Options]) -> Completion | list[Completion]:
        """The answer to [{"role": "user", "content": ...}, ...], or to each in a list of those."""
        if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
            return self.generate([self.chat_prompt(each) for each in messages], **options)
        return self.generate(self.chat_prompt(messages), **options)

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The token ids that `chat` continues, to be passed to `stream`."""
        tokenizer = self._require_tokenizer("chat")
        check_messages(messages)
        for index, message in enumerate(messages):
            self._check_start_fits(message["content"], f"messages[{index}]")
        return tokenizer.encode_chat(messages)

    def score(self, prompt: Prompt, continuations: Sequence[Prompt]) -> list[float]:
        """The natural logarithm of each continuation's probability after the prompt.

        Example:
            positive, negative = generator.score("A joy to watch. The review is", [" positive", " negative"])
        """
        continuations = plain(continuations)
        if not isinstance(continuations, list | tuple):
            raise TypeError(f"continuations is a {type(continuations).__name__}; expected a list of them")
        given = self._prompt_ids(prompt, "the prompt")
        jobs = []
        for index, continuation in enumerate(continuations):
            name = f"continuation {index}"
            tokens = given + self._continuation_ids(prompt, given, continuation, name)
            self._check_fits(tokens, f"the prompt with {name}")
            jobs.append(sequence.Scoring(f"the prompt with {name}", tokens, len(given)))
        return self._score(jobs)

    def perplexity(
        self, text: Prompt, context: int = 1024, *, progress: Callable[[int, int], None] | None = None
    ) -> float:
        """Over separate windows of `context` tokens, in each of which all but the first are predicted.

        No special token is added. `progress` is called with the tokens done and their total.
        """
        if type(context) is not int or not 2 <= context <= self.config.context:
            raise ValueError(f"context is {context!r}; expected an integer from 2 to {self.config.context}")
        if progress is not None and not callable(progress):
            raise TypeError(f"progress is a {type(progress).__name__}; expected a function or None")
        tokens = self._ids(text, "the text", add_special_tokens=False)
        if len(tokens) < 2:
            raise ValueError(f"the text has {len(tokens)} tokens; expected at least 2")
        total = 0.0
        predicted = 0
        span = context * max(1, SCORED_TOGETHER // context)
        for first in range(0, len(tokens), span):
            end = min(first + span, len(tokens))
            windows = [tokens[start : start + context] for start in range(first, end, context)]
            total += sum(self._score([sequence.Scoring("a window", window, 1) for window in windows]))
            predicted += end - first - len(windows)
            if progress is not None:
                progress(end, len(tokens))
        try:
            return math.exp(-total / predicted)
        except OverflowError:
            return math.inf

    def _score(self, jobs: list[sequence.Scoring]) -> list[float]:
        scheduler = self._scheduler
        for job in jobs:
            scheduler.check_fits(job)
        with contextlib.closing(scheduler.run(jobs)) as news:
            for job in news:
                job.is_closed = job.is_done
                if job.error is not None:
                    raise job.error
        return [sum(job.logprobs, 0.0) for job in jobs]

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, and this Generator has none; pass token ids")
        return self.tokenizer

    def _ids(self, text: Any, name: str, *, add_special_tokens: bool) -> list[int]:
        if isinstance(text, str):
            text = self._require_tokenizer(name).encode(text, add_special_tokens=add_special_tokens)
        text = plain(text)
        if not isinstance(text, list | tuple | range):
            raise TypeError(f"{name} is a {type(text).__name__}; expected a string or a list of token ids")
        ids = []
        vocab_size = self.config.vocab_size
        for each in text:
            token = each if type(each) is int else plain(each)
            if type(token) is not int or not 0 <= token < vocab_size:
                raise ValueError(f"{name} holds {token!r:.40}; expected token ids in [0, {vocab_size})")
            ids.append(token)
        return ids

    def _prompt_ids(self, prompt: Any, name: str) -> list[int]:
        self._check_start_fits(prompt, name)
        ids = self._ids(prompt, name, add_special_tokens=True)
        if not ids:
            start = (self._defaults.start_tokens or self._defaults.end_tokens)[:1]
            if not start:
                raise ValueError(f"{name} is empty, and the model has no start token to begin from")
            ids = self._ids(start, "the model's start token", add_special_tokens=False)
        self._check_fits(ids, name)
        return ids

    def _continuation_ids(self, prompt: Any, given: list[int], continuation: Any, name: str) -> list[int]:
        """Read after the prompt where that splits cleanly, as some tokenizers put a space before any text."""
        self._check_start_fits(continuation, name)
        if isinstance(prompt, str) and isinstance(continuation, str):
            joined = self._ids(prompt + continuation, name, add_special_tokens=True)
            if joined[: len(given)] == given:
                return joined[len(given) :]
        return self._ids(continuation, name, add_special_tokens=False)

    def _check_start_fits(self, text: Any, name: str) -> None:
        """Refuses a vast text from its start alone: a tokenizer takes hundreds of bytes a character, and ends
        the process if it cannot have them. The margin of two covers a cut that splits a token."""
        context = self.config.context
        length = max(LONG_TEXT, 16 * context)
        while isinstance(text, str) and length < len(text):
            if len(self._require_tokenizer(name).encode(text[:length])) > 2 * context:
                raise ValueError(f"{name} has over {2 * context} tokens; the model's context is {context}")
            length *= 4

    def _check_fits(self, ids: list[int], name: str) -> None:
        if len(ids) > self.config.context:
            raise ValueError(f"{name} has {len(ids)} tokens; the model's context is {self.config.context}")


def _is_batch(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple):
        return False
    return not prompt or isinstance(plain(prompt[0]), str | list | tuple | range)


def _chunks(scheduler: Scheduler, sequences: list[sequence.Sequence], tokenizer: Tokenizer | None) -> Chunks:
    readers: dict[int, Reader] = {}
    with contextlib.closing(scheduler.run(sequences)) as news:
        for each in news:
            if each.index not in readers:
                readers[each.index] = Reader(each, tokenizer)
            yield from readers[each.index].read()
