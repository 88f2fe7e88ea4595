"""The public face of generation: prompts and options in, text out."""

import contextlib
import math
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack, overload

import torch

from fastlm.generation import sequence
from fastlm.generation.engine import Engine
from fastlm.generation.request import Defaults, Options, plain
from fastlm.generation.sequence import Chunk, FinishReason
from fastlm.generation.tokenizer import Message, Tokenizer
from fastlm.models import Config, Transformer
from fastlm.models.checkpoint import Checkpoint

Prompt = str | Sequence[int]
Chunks = typing.Generator[Chunk, None, None]

DEFAULT_BATCH_SIZE = 64


class Completion(NamedTuple):
    """The new tokens alone. They include an end token or those of a stop string; the text has neither."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason


class Generator:
    """Generates and scores text with a snapshot of a Transformer. Threads may share one.

    `tokenizer` is one of tokenizers or transformers. Without it, prompts are token ids and the text is empty.
    At most `max_batch_size` prompts of a call are decoded together; the others wait their turn.

    Example:
        generator = fastlm.Generator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        print(generator.generate("The capital of France is", max_new_tokens=8).text)
    """

    def __init__(
        self, model: Transformer, tokenizer: Any = None, *, max_batch_size: int = DEFAULT_BATCH_SIZE
    ) -> None:
        if not isinstance(model, Transformer):
            raise TypeError(f"model is a {type(model).__name__}; expected a fastlm.Transformer")
        if type(max_batch_size) is not int or max_batch_size < 1:
            raise ValueError(f"max_batch_size is {max_batch_size!r}; expected an integer of at least 1")
        self.tokenizer = None if tokenizer is None else Tokenizer.adopt(tokenizer)
        self.max_batch_size = max_batch_size
        self._model = model
        self.refresh()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        *,
        max_batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> "Generator":
        """Like Transformer.from_pretrained, with the tokenizer. The weights are held once, packed."""
        checkpoint = Checkpoint(name_or_folder)
        model = Transformer.from_checkpoint(checkpoint, dtype, device, packed=True)
        return cls(model, Tokenizer.from_checkpoint(checkpoint), max_batch_size=max_batch_size)

    def refresh(self) -> None:
        """Takes a new snapshot of the model's weights. Streams under way finish on the old one."""
        self._defaults = Defaults(self._model, self.tokenizer)
        self._engine = Engine(self._model.packed())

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

        With a list of prompts, each option may be a list too; for `stop`, that is a list of lists.
        """
        prompt = plain(prompt)
        chunks: list[list[Chunk]] = [[] for _ in range(len(prompt) if _is_batch(prompt) else 1)]
        with contextlib.closing(self.stream(prompt, **options)) as stream:
            for chunk in stream:
                chunks[chunk.index].append(chunk)
        completions = [_join(each) for each in chunks]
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
        sequences = (
            sequence.Sequence(index, request, self.config.context, self.tokenizer)
            for index, request in enumerate(self._defaults.requests(prompts, options, is_batch))
        )
        return self._engine.generate(sequences, self.max_batch_size)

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
        return self._require_tokenizer("chat").encode_chat(messages)

    def score(self, prompt: Prompt, continuations: Sequence[Prompt]) -> list[float]:
        """The natural logarithm of each continuation's probability after the prompt.

        Example:
            positive, negative = generator.score("A joy to watch. The review is", [" positive", " negative"])
        """
        continuations = plain(continuations)
        if not isinstance(continuations, list | tuple):
            raise TypeError(f"continuations is a {type(continuations).__name__}; expected a list of them")
        given = self._prompt_ids(prompt, "the prompt")
        texts = []
        for index, continuation in enumerate(continuations):
            name = f"continuation {index}"
            tokens = given + self._continuation_ids(prompt, given, continuation, name)
            self._check_fits(tokens, f"the prompt with {name}")
            texts.append(tokens)
        return [self._engine.log_probability(tokens, len(given)) for tokens in texts]

    def perplexity(
        self, text: Prompt, context: int = 1024, *, progress: Callable[[int, int], None] | None = None
    ) -> float:
        """Over separate windows of `context` tokens, in each of which all but the first are predicted.

        No special token is added. `progress` is called with the tokens done and their total.
        """
        if type(context) is not int or not 2 <= context <= self.config.context:
            raise ValueError(f"context is {context!r}; expected an integer from 2 to {self.config.context}")
        tokens = self._ids(text, "the text", add_special_tokens=False)
        if len(tokens) < 2:
            raise ValueError(f"the text has {len(tokens)} tokens; expected at least 2")
        total = 0.0
        predicted = 0
        for start in range(0, len(tokens), context):
            window = tokens[start : start + context]
            total += self._engine.log_probability(window, 1)
            predicted += len(window) - 1
            if progress is not None:
                progress(start + len(window), len(tokens))
        try:
            return math.exp(-total / predicted)
        except OverflowError:
            return math.inf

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
        ids = [token if type(token) is int else plain(token) for token in text]
        vocab_size = self.config.vocab_size
        for token in ids:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise ValueError(f"{name} holds {token!r:.40}; expected token ids in [0, {vocab_size})")
        return ids

    def _prompt_ids(self, prompt: Any, name: str) -> list[int]:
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
        if isinstance(prompt, str) and isinstance(continuation, str):
            joined = self._ids(prompt + continuation, name, add_special_tokens=True)
            if joined[: len(given)] == given:
                return joined[len(given) :]
        return self._ids(continuation, name, add_special_tokens=False)

    def _check_fits(self, ids: list[int], name: str) -> None:
        if len(ids) > self.config.context:
            raise ValueError(f"{name} has {len(ids)} tokens; the model's context is {self.config.context}")


def _is_batch(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple):
        return False
    return not prompt or isinstance(plain(prompt[0]), str | list | tuple | range)


def _join(chunks: list[Chunk]) -> Completion:
    finish_reason = chunks[-1].finish_reason
    assert finish_reason is not None
    token_ids = [token for chunk in chunks for token in chunk.token_ids]
    return Completion("".join(chunk.text for chunk in chunks), token_ids, finish_reason)
