"""A checkpoint's tokenizer and chat template."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from fastlm.models.checkpoint import Checkpoint
from fastlm.models.settings import Settings
from fastlm.text_files import read_text

NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

Message = Mapping[str, Any]


class Tokenizer:
    """A private copy of a `tokenizers.Tokenizer`, which never pads or truncates."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: dict[str, str], template: Any) -> None:
        backend.no_padding()
        backend.no_truncation()
        added = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        named = [token for token in named_tokens.values() if backend.token_to_id(token) is not None]
        backend.add_special_tokens([token for token in named if token not in added])
        self._backend = backend
        self._named_tokens = named_tokens
        self._template = _default_template(template)
        self.special_ids = frozenset(
            token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Tokenizer":
        path = checkpoint.require("tokenizer.json")
        source = read_text(path)
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from error
        settings = checkpoint.optional_settings("tokenizer_config.json")
        template_file = checkpoint.find("chat_template.jinja")
        template = read_text(template_file) if template_file else settings.get("chat_template")
        return cls(backend, _named_tokens(settings), template)

    @classmethod
    def adopt(cls, tokenizer: Any) -> "Tokenizer":
        """From a tokenizer of fastlm, of tokenizers or of transformers."""
        if isinstance(tokenizer, cls):
            return tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not isinstance(backend, tokenizers.Tokenizer):
            raise TypeError(
                f"tokenizer is a {type(tokenizer).__name__}; "
                "expected a tokenizers.Tokenizer, a fast tokenizer of transformers or None"
            )
        named = {name: str(token) for name in NAMED_TOKENS if (token := getattr(tokenizer, name, None))}
        copy = tokenizers.Tokenizer.from_str(backend.to_str())
        return cls(copy, named, getattr(tokenizer, "chat_template", None))

    def named_ids(self, name: str) -> tuple[int, ...]:
        """The id of "bos_token" or "eos_token", if there is one."""
        token = self._named_tokens.get(name)
        token_id = None if token is None else self._backend.token_to_id(token)
        return () if token_id is None else (token_id,)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._encoding(text, add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        """Without the special tokens."""
        return self._backend.decode(ids)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The prompt after checked messages. Only the template can put special tokens in it."""
        from fastlm.generation.chat import render  # jinja2 is slow to import

        if self._template is None:
            raise ValueError("this model has no chat template; use generate, or an instruction-tuned model")
        spellings: dict[str, str] = {}
        text = render(self._template, self._disguise(messages, spellings), self._named_tokens)
        encoding = self._encoding(text)
        if not spellings:
            return encoding.ids

        ids: list[int] = []
        stretch: list[int] = []  # the tokens since the template's last special token
        start = 0
        for token, (begin, end) in [
            *zip(encoding.ids, encoding.offsets, strict=True),
            (None, (len(text), 0)),
        ]:
            if token is not None and not self._is_spelled(token, text[begin:end]):
                stretch.append(token)
                continue
            restored = disguised = text[start:begin]
            for stand_in, spelling in spellings.items():
                restored = restored.replace(stand_in, spelling)
            if restored != disguised:
                stretch = self._literal_backend.encode(restored, add_special_tokens=False).ids
            ids += stretch if token is None else [*stretch, token]
            stretch, start = [], end
        return ids

    def _disguise(self, value: Any, spellings: dict[str, str]) -> Any:
        """Plain data in which whatever spells a special token has a stand-in, noted in `spellings`."""
        if isinstance(value, str):
            encoding = self._encoding(value)
            pieces = []
            start = 0
            for token, (begin, end) in zip(encoding.ids, encoding.offsets, strict=True):
                if token in self.special_ids and begin >= start:
                    spelling = value[begin:end]
                    stand_in = uuid.uuid5(self._namespace, spelling).hex
                    spellings[stand_in] = spelling
                    pieces += [value[start:begin], stand_in]
                    start = end
            return "".join([*pieces, value[start:]])
        if isinstance(value, Mapping):
            return {self._disguise(key, spellings): self._disguise(value[key], spellings) for key in value}
        if isinstance(value, list | tuple):
            return [self._disguise(item, spellings) for item in value]
        if value is None or type(value) in (bool, int, float):
            return value
        raise TypeError(f"messages hold a {type(value).__name__}; expected only what JSON can hold")

    def _is_spelled(self, token: int, text: str) -> bool:
        """Whether this is a special token written out, not the unknown token standing for other text."""
        return token in self.special_ids and text.strip() == str(self._backend.id_to_token(token)).strip()

    def _encoding(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"the text is not valid Unicode at character {error.start}; expected no lone surrogate"
            ) from error
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    @functools.cached_property
    def _namespace(self) -> uuid.UUID:
        return uuid.uuid4()

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        """Reads the spelling of a special token as ordinary text."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend


def _named_tokens(settings: Settings) -> dict[str, str]:
    tokens = {}
    for name in NAMED_TOKENS:
        token = settings.get(name)
        if isinstance(token, Mapping):
            token = token.get("content")
        if isinstance(token, str):
            tokens[name] = token
        elif token is not None:
            raise settings.error(name, "a string")
    return tokens


def _default_template(template: Any) -> str | None:
    """A tokenizer may hold several templates by name."""
    if isinstance(template, list) and all(isinstance(entry, Mapping) for entry in template):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if isinstance(template, Mapping):
        template = template.get("default")
    if template is not None and not isinstance(template, str):
        raise ValueError(f"the tokenizer's chat_template is a {type(template).__name__}; expected a string")
    return template or None


def check_messages(messages: Any) -> None:
    expected = 'like {"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages is {messages!r:.60}; expected a list of one or more {expected}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(f"messages[{index}] is {message!r:.60}; expected two strings, {expected}")
