"""Continuous batching, the cache's budget, shared prefixes, and what happens when callers misbehave."""

import itertools
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastlm import Generator
from fastlm.generation.cache import PAGE_SIZE, PagePool
from fastlm.generation.prefill import Prefiller
from fastlm.generation.prefixes import PrefixIndex
from fastlm.generation.sequence import Scoring, Sequence
from fastlm.generation.step import DecodeStep
from tests import generating
from tests.generating import pool_of, tokens_of
from tests.tiny_models import greedy, prompts_of, tiny_model

device, model = generating.device, generating.model


def bytes_for(model, pages):
    pool = PagePool(model)
    pool.reserve([[]], [pages * PAGE_SIZE])
    return sum(layer.nbytes for layer in pool.keys + pool.values)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each pass over prompts."""
    counts = []
    feed = Prefiller._feed
    monkeypatch.setattr(
        Prefiller,
        "_feed",
        lambda self, jobs, length: counts.append(len(jobs) * length) or feed(self, jobs, length),
    )
    return counts


def last_tokens_fed(generator):
    """For each prompt: a queue that runs ahead leaves the last token to a decode step."""
    return 0 if generator._engine.queue.run_ahead else 1


def test_the_first_token_comes_from_the_pass_over_the_prompt(monkeypatch):
    model = tiny_model(eos_token_id=None)
    prompts = prompts_of(2, 9, 14, 130)
    expected = [greedy(model, each, 1) for each in prompts]
    monkeypatch.setattr(DecodeStep, "run", None)
    chunks = itertools.islice(Generator(model).stream(prompts), len(prompts))
    assert [chunk.token_ids for chunk in sorted(chunks)] == expected


def test_a_prompt_may_end_in_a_pass_that_also_scores():
    model = tiny_model(eos_token_id=None)
    prompt, other, choice = prompts_of(12, 8, 3)
    generator = Generator(model)
    engine = generator._engine
    (request,) = generator._defaults.requests([prompt], {}, False)
    continued, scored = Sequence("", 0, request, 100), Scoring("", other + choice, len(other))
    engine.step([continued, scored])
    assert continued.tokens == prompt + greedy(model, prompt, 1)
    assert [sum(scored.logprobs)] == Generator(model).score(other, [choice])


def test_a_finished_prompt_is_replaced_at_once(model):
    prompts, counts = prompts_of(5, 6, 7, 8), [40, 2, 2, 2]
    chunks = list(Generator(model, max_batch_size=2).stream(prompts, max_new_tokens=counts))
    assert [chunk.index for chunk in chunks if chunk.finish_reason] == [1, 2, 3, 0]
    for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
        assert [chunk.token_ids[0] for chunk in chunks if chunk.index == index] == greedy(
            model, prompt, count
        )


def test_decoding_goes_on_while_a_long_prompt_is_read(model):
    generator = Generator(model)
    generator._engine.queue.prefill_tokens = 16
    order = [chunk.index for chunk in generator.stream(prompts_of(3, 200), max_new_tokens=8)]
    assert order == [0] * 8 + [1] * 8


def test_a_later_call_does_not_wait_for_all_of_an_earlier_one(model, fed):
    generator = Generator(model, max_batch_size=1)
    many = generator.stream(prompts_of(*[5] * 20), max_new_tokens=2)
    next(many)
    generator.generate([7, 8, 9], max_new_tokens=2)
    assert len(fed) <= 4


def test_prompts_beyond_the_budget_wait_and_one_that_cannot_fit_is_refused(model):
    generator = Generator(model, cache_bytes=bytes_for(model, 3))
    prompts = prompts_of(100, 70, 3, 185, 60)
    assert tokens_of(generator.generate(prompts, max_new_tokens=8)) == [
        greedy(model, each, 8) for each in prompts
    ]
    assert pool_of(generator).capacity == 3
    with pytest.raises(
        ValueError, match=r"prompt 3 may come to 194 tokens, and the cache's budget holds 192"
    ):
        generator.stream(prompts, max_new_tokens=9)
    with pytest.raises(ValueError, match="continuation 0 may come to 195 tokens"):
        generator.score(prompts[3], [[5] * 10])


def test_a_failed_step_reaches_only_the_call_that_caused_it(model, monkeypatch):
    empty = PagePool._empty
    monkeypatch.setattr(PagePool, "_empty", lambda pool, pages: empty(pool, pages if pages <= 3 else -1))
    generator = Generator(model, max_batch_size=2)
    stream = generator.stream(prompts_of(3, 3, 250), max_new_tokens=[1, 1, 5])
    next(stream)
    assert generator.generate([5], max_new_tokens=9).token_ids == greedy(model, [5], 9)
    with pytest.raises(RuntimeError, match="negative dimension"):
        list(stream)
    with pytest.raises(RuntimeError, match="negative dimension"):
        generator.score([5], prompts_of(250))
    assert pool_of(generator).pages_in_use == 0


def test_outgrown_storage_is_let_go():
    generator = Generator(tiny_model())
    generator.generate([5], max_new_tokens=9)
    storage = weakref.ref(pool_of(generator).keys[0])
    generator.score([5], prompts_of(250))
    assert storage() is None


def test_padding_never_reaches_a_prompt(model):
    with torch.no_grad():
        model.token_embedding[0] = torch.nan
    prompts = prompts_of(9, 14)
    assert tokens_of(Generator(model).generate(prompts, max_new_tokens=2)) == [
        greedy(model, each, 2) for each in prompts
    ]


@pytest.mark.parametrize("length", [20, 64, 130])
def test_a_common_prefix_is_computed_once(model, fed, length):
    prefix, *ends = prompts_of(length, 6, 6, 6, 6)
    prompts = [prefix + end for end in ends]
    generator = Generator(model)
    completions = generator.generate(prompts, max_new_tokens=5)
    assert tokens_of(completions) == [greedy(model, each, 5) for each in prompts]
    assert sum(fed) == length + 4 * (5 + last_tokens_fed(generator))
    fed.clear()
    assert generator.generate(prompts, max_new_tokens=5) == completions
    assert not fed
    assert pool_of(generator).pages_in_use == 0


def test_a_conversation_feeds_only_what_is_new(model, fed):
    history, question = prompts_of(90, 10)
    generator = Generator(model)
    history += generator.generate(history, max_new_tokens=30).token_ids + question
    assert generator.generate(history, max_new_tokens=9).token_ids == greedy(model, history, 9)
    assert sum(fed) == 89 + 10 + 2 * last_tokens_fed(generator)


@pytest.mark.parametrize(("reuses", "tokens"), [(True, 119 + 3 * 2), (False, 3 * 121)])
def test_the_choices_of_score_share_their_prompt(model, fed, reuses, tokens):
    prompt, *choices = prompts_of(120, 2, 2, 2)
    scores = Generator(model, reuse_prefixes=reuses).score(prompt, choices)
    assert sum(fed) == tokens
    assert scores == pytest.approx([Generator(model).score(prompt, [each])[0] for each in choices], rel=1e-5)


def test_the_index_finds_the_longest_prefix_and_only_after_the_same_tokens():
    draw = random.Random(0)
    texts = [[draw.choice([1, 257, 65537]) for _ in range(draw.randrange(12))] for _ in range(150)]
    index, pages, stored = PrefixIndex(3), itertools.count(), {}
    for text in texts[:50]:
        own = [next(pages) for _ in range(0, len(text), 3)]
        index.add(text, own)
        stored |= {page: text[: 3 * place + 3] for place, page in enumerate(own)}
    for text in texts:
        match = index.find(text)
        assert match.length == max(
            n for n in range(len(text) + 1) if any(each[:n] == text[:n] for each in texts[:50])
        )
        for place, page in enumerate(match.pages):
            end = min(3 * place + 3, match.length)
            assert stored[page][:end] == text[:end]


WITH_LOCKS = (
    "Scheduler.run",
    "Scheduler._wait_or_step",
    "Engine.step",
    "CudaQueue.capture",
    "CudaQueue.active",
    "_collector_paused",
)


def interrupt_after(lines):
    """Raises KeyboardInterrupt in this thread, at a line of the generation package."""
    countdown = itertools.count(lines, -1)

    def trace(frame, event, _):
        code = frame.f_code
        if "fastlm/generation" not in code.co_filename or code.co_qualname in WITH_LOCKS:
            return None  # unlike a signal, a trace function can also strike as a `with` releases its lock
        if event == "line" and next(countdown) <= 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)


def test_an_interrupt_anywhere_harms_no_other_stream():
    generator = Generator(tiny_model(eos_token_id=None))
    prefix, other = prompts_of(70, 9)
    options = {"max_new_tokens": 6, "temperature": 1.0, "seed": 1, "logprobs": True}
    expected = generator.generate(prefix, **options)
    for lines in itertools.count(0, 7):
        bystander = generator.stream(prefix, **options)
        chunks = [next(bystander)]
        try:
            interrupt_after(lines)
            generator.generate([[*prefix, 5 + lines % 200], other], max_new_tokens=3)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        chunks += bystander
        assert [chunk.token_ids[0] for chunk in chunks] == expected.token_ids
        assert [chunk.logprobs[0] for chunk in chunks] == expected.logprobs
        assert pool_of(generator).pages_in_use == 0
    assert lines > 1000


def test_a_thousand_mixed_requests_under_a_small_budget(device):
    model = tiny_model(eos_token_id=9).to(device)
    draw = random.Random(0)
    stems = prompts_of(140, 140, 140)
    kinds = [
        {
            "prompt": draw.choice(stems)[: draw.randrange(140)]
            + [draw.randrange(3, 99)] * draw.randint(1, 20),
            "max_new_tokens": draw.randrange(16),
            # A GPU's rounding depends on the batch, which would move a draw now and then.
            "temperature": draw.choice([0, 0 if device == "cuda" else 1.0]),
            "repetition_penalty": draw.choice([1, 1, 1.3]),
            "seed": seed,
        }
        for seed in range(60)
    ]
    alone = Generator(model, reuse_prefixes=False, speculate=False)
    expected = [alone.generate(**kind).token_ids for kind in kinds]
    generator = Generator(model, max_batch_size=6, cache_bytes=bytes_for(model, 8))

    def call(seed):
        draw = random.Random(seed)
        chosen = draw.choices(range(len(kinds)), k=5)
        stream = generator.stream(**{name: [kinds[each][name] for each in chosen] for name in kinds[0]})
        wanted = draw.choice([None, None, draw.randrange(20)])
        tokens = [[] for _ in chosen]
        try:
            if seed % 10 == 0:
                interrupt_after(draw.randrange(5000))
            for chunk in itertools.islice(stream, wanted):
                tokens[chunk.index] += chunk.token_ids
        except KeyboardInterrupt:
            wanted = 0
        finally:
            sys.settrace(None)
        for each, got in zip(chosen, tokens, strict=True):
            assert got == expected[each][: None if wanted is None else len(got)]

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(200)))
    assert generator.generate(**kinds[0]).token_ids == expected[0]
    assert pool_of(generator).pages_in_use == 0
    assert pool_of(generator).capacity <= 8
    assert len(generator._engine._pages._index._entries) <= 8
    assert not generator._scheduler._running
