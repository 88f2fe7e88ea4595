"""Wrong and extreme arguments to a Transformer, a KVCache and a Generator."""

import functools

import hypothesis
import pytest
import tokenizers
import torch
from hypothesis import strategies

import fastlm
from fastlm.generation.generator import LONG_TEXT
from fastlm.generation.tokenizer import Tokenizer
from tests.mutations import chooser, mutated, outcome, searching
from tests.tiny_models import CHAT_TEMPLATE, greedy, random_ids, tiny_model, tiny_tokenizer

CONTEXT = 70  # just over a page, so that no accepted request runs for long
PROMPT = [5, 6, 7]
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
OPTIONS = {"max_new_tokens": 3, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 1}
OPTIONS |= {"repetition_penalty": 1.2, "stop": ["zz"], "ignore_eos": True, "logprobs": True}
SETTINGS = {"max_batch_size": 2, "cache_bytes": 1 << 20, "reuse_prefixes": True, "speculate": True}
CALLS = {
    "forward": {
        "input_ids": random_ids(3, 5),
        "attention_mask": MASK,
        "position_ids": torch.arange(5).repeat(3, 1),
        "labels": random_ids(3, 5),
        "cache": None,
    },
    "cached": {"input_ids": random_ids(3, 5), "attention_mask": MASK, "page_size": 4},
    "extend": {"counts": [2, 0, 5]},
    "construct": SETTINGS | {"tokenizer": None},
    "generate": OPTIONS | {"prompt": "the fox", "logits_processors": None},
    "generate_batch": {
        "prompt": ["the", PROMPT, torch.tensor(PROMPT)],
        "max_new_tokens": [1, 2, 3],
        "seed": 2,
    },
    "chat": {"messages": [{"role": "user", "content": "hello", "name": "a"}], "max_new_tokens": 2},
    "score": {"prompt": "the", "continuations": [" fox", PROMPT, torch.tensor(PROMPT)]},
    "perplexity": {"text": random_ids(9), "context": 4, "progress": None},
}


class Subject:
    """A model and its Generator, with a method for each of CALLS."""

    def __init__(self, family):
        self.model = tiny_model(
            family, max_position_embeddings=CONTEXT, n_positions=CONTEXT, eos_token_id=None
        )
        self.generator = fastlm.Generator(self.model, Tokenizer(tiny_tokenizer(), {}, CHAT_TEMPLATE))
        self.expected = greedy(self.model, PROMPT, 2)
        self.generate = self.generate_batch = self.generator.generate
        self.chat, self.score = self.generator.chat, self.generator.score
        self.perplexity = self.generator.perplexity

    def forward(self, **arguments):
        result = self.model(**arguments)
        with fastlm.backend("reference"):
            torch.testing.assert_close(result, self.model(**arguments), rtol=0, atol=1e-3, equal_nan=True)

    def cached(self, page_size, **arguments):
        logits = self.model(**arguments, cache=fastlm.KVCache(self.model, page_size=page_size)).logits
        mask = arguments["attention_mask"]
        real = slice(None) if mask is None else mask[:, -logits.shape[1] :] == 1
        expected = self.model(arguments["input_ids"], attention_mask=None if mask is None else real).logits
        torch.testing.assert_close(logits[real], expected[real], rtol=0, atol=1e-3)

    def extend(self, counts):
        cache = fastlm.KVCache(self.model)
        cache.extend(counts)
        assert cache.lengths == counts
        assert min(counts) >= 0

    def construct(self, **settings):
        generator = fastlm.Generator(self.model, **settings)
        assert generator.generate(PROMPT, max_new_tokens=2).token_ids == self.expected


subject_of = functools.cache(Subject)


def check(name, choose):
    subject = subject_of(choose("family", ["llama", "gpt2"]))
    outcome(getattr(subject, name), **mutated(CALLS[name], choose))
    assert subject.generator.generate(PROMPT, max_new_tokens=2).token_ids == subject.expected


@pytest.mark.parametrize("name", CALLS)
def test_the_call_is_valid_as_it_stands(name):
    getattr(subject_of("llama"), name)(**CALLS[name])


@pytest.mark.parametrize("name", CALLS)
@searching
@hypothesis.given(data=strategies.data())
def test_a_call_answers_or_explains_and_the_generator_carries_on(name, data):
    check(name, chooser(data))


def test_a_long_text_of_few_tokens_is_accepted():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"the": 5}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    generator = fastlm.Generator(subject_of("llama").model, tokenizer)
    spaced = "the" + " " * 2 * LONG_TEXT + "the"
    assert generator.score(spaced, [[7]]) == generator.score([5, 5], [[7]])
