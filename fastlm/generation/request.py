"""Checks a caller's options, and fills in what was left out from the checkpoint's generation_config.json."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar

import numpy as np
import torch

from fastlm.generation.tokenizer import Tokenizer
from fastlm.models import Transformer
from fastlm.models.settings import Settings

T = TypeVar("T")
PerPrompt: TypeAlias = T | Sequence[T | None] | None
# From the tokens so far [1, length] and float32 logits [1, vocabulary], the logits to sample from.
Processor: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

FILTERS = ("top_k", "top_p", "min_p")
# Options that are lists themselves, by what they hold.
LISTS: dict[str, Any] = {"stop": str, "logits_processors": Callable}
DEFAULT_NEW_TOKENS = 256
FLOAT32 = torch.finfo(torch.float32)

# option: its type, the test of its value, and that test in words.
RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_new_tokens": (numbers.Integral, lambda value: value >= 0, "an integer of at least 0"),
    "temperature": (numbers.Real, lambda value: 0 <= value < math.inf, "a finite number of at least 0"),
    "top_k": (numbers.Integral, lambda value: value >= 1, "an integer of at least 1"),
    "top_p": (numbers.Real, lambda value: 0 < value <= 1, "a number in (0, 1]"),
    "min_p": (numbers.Real, lambda value: 0 <= value <= 1, "a number in [0, 1]"),
    "repetition_penalty": (numbers.Real, lambda value: 0 < value < math.inf, "a finite number above 0"),
    "seed": (numbers.Integral, lambda value: -(2**63) <= value < 2**64, "an integer of 64 bits"),
}

# Settings of transformers' own decoding that would change its output, with the values that do not.
UNSUPPORTED_SETTINGS = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "stop_strings": [],
}


class Options(TypedDict, total=False):
    """The keywords of Generator.generate, stream and chat."""

    max_new_tokens: PerPrompt[int]
    temperature: PerPrompt[float]
    top_k: PerPrompt[int]
    top_p: PerPrompt[float]
    min_p: PerPrompt[float]
    repetition_penalty: PerPrompt[float]
    seed: PerPrompt[int]
    stop: PerPrompt[str | Sequence[str]]
    ignore_eos: PerPrompt[bool]
    logprobs: PerPrompt[bool]
    logits_processors: PerPrompt[Processor | Sequence[Processor]]


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int  # signed 64 bits
    stop: tuple[str, ...]
    end_tokens: tuple[int, ...]
    logprobs: bool
    logits_processors: tuple[Processor, ...]


class Defaults:
    """What a checkpoint says about generating from it."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer | None) -> None:
        config = model.config
        settings = Settings(model.generation_config, "generation_config.json")
        self._vocab_size = config.vocab_size
        self._has_tokenizer = tokenizer is not None
        self.end_tokens = settings.token_ids("eos_token_id") or config.eos_token_ids
        self.start_tokens = settings.token_ids("bos_token_id") or config.bos_token_ids
        if tokenizer is not None:
            self.end_tokens = self.end_tokens or tokenizer.named_ids("eos_token")
            self.start_tokens = self.start_tokens or tokenizer.named_ids("bos_token")
        self._samples = settings.flag("do_sample", False)
        self._values = {
            "temperature": 1,
            "top_k": config.vocab_size,
            "top_p": 1,
            "min_p": 0,
            "repetition_penalty": 1,
        }
        for name in self._values:
            value = settings.get(name)
            is_off = name == "top_k" and value in (0, -1)
            if value is not None and not is_off:
                self._values[name] = check_option(name, value, f"{settings.source}: ")
        ignored = [name for name, off in UNSUPPORTED_SETTINGS.items() if settings.get(name, off) != off]
        if ignored:
            warnings.warn(f"fastlm ignores {', '.join(ignored)} in {settings.source}", stacklevel=4)

    def requests(self, prompts: list[list[int]], options: Options, is_batch: bool) -> list[Request]:
        columns = {}
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise TypeError(
                    f"{name} is not an option; expected one of {', '.join(Options.__annotations__)}"
                )
            columns[name] = _per_prompt(name, value, len(prompts), is_batch)
        return [
            self._request(
                prompt, {name: each[index] for name, each in columns.items() if each[index] is not None}
            )
            for index, prompt in enumerate(prompts)
        ]

    def _request(self, prompt: list[int], given: dict[str, Any]) -> Request:
        values = self._values | given
        samples = self._samples or any(name in given for name in ("temperature", *FILTERS))
        temperature = _float32(values["temperature"]) if samples else 0.0
        seed = given.get("seed")
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu")) if temperature else 0
        if given.get("stop") and not self._has_tokenizer:
            raise ValueError("stop strings need a tokenizer, and this Generator has none")
        return Request(
            prompt=prompt,
            max_new_tokens=given.get("max_new_tokens", DEFAULT_NEW_TOKENS),
            temperature=temperature,
            top_k=min(values["top_k"], self._vocab_size),
            top_p=_float32(values["top_p"]),
            min_p=float(values["min_p"]),
            repetition_penalty=_float32(values["repetition_penalty"]),
            seed=(seed + 2**63) % 2**64 - 2**63,
            stop=given.get("stop", ()),
            end_tokens=() if given.get("ignore_eos") else self.end_tokens,
            logprobs=given.get("logprobs", False),
            logits_processors=given.get("logits_processors", ()),
        )


def check_option(name: str, value: Any, source: str = "") -> Any:
    """The value as a plain Python one, if it suits the option."""
    if value is None:
        return None
    if name == "stop":
        stops = (value,) if isinstance(value, str) else value
        if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
            raise ValueError(f"stop is {value!r}; expected a string or a list of strings, none of them empty")
        return tuple(stops)
    if name == "logits_processors":
        processors = value if isinstance(value, list | tuple) else (value,)
        if not all(map(callable, processors)):
            raise ValueError(f"logits_processors is {value!r}; expected a function or a list of functions")
        return tuple(processors)
    if name in ("ignore_eos", "logprobs"):
        if not isinstance(value, bool):
            raise ValueError(f"{name} is {value!r}; expected True or False")
        return value
    kind, is_valid, expected = RULES[name]
    if isinstance(value, bool) or not isinstance(value, kind) or not is_valid(value):
        raise ValueError(f"{source}{name} is {value!r}; expected {expected}")
    return value


def plain(value: Any) -> Any:
    """Tensors, arrays and their scalars as lists and numbers."""
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray | np.generic) else value


def _per_prompt(name: str, value: Any, count: int, is_batch: bool) -> list[Any]:
    value = plain(value)
    is_list = is_batch and isinstance(value, list | tuple | range)
    if is_list and not (name in LISTS and all(isinstance(each, LISTS[name]) for each in value)):
        if len(value) != count:
            raise ValueError(
                f"{name} has {len(value)} values; expected one, or one for each of {count} prompts"
            )
        return [check_option(name, plain(each)) for each in value]
    value = check_option(name, value)
    if name == "seed" and value is not None:
        return [value + index for index in range(count)]
    return [value] * count


def _float32(value: float) -> float:
    """The nearest value that float32 does not turn into 0 or infinity."""
    return float(min(max(value, FLOAT32.tiny), FLOAT32.max)) if value else 0.0
