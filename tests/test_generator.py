"""The Generator's tokens and its use of the cache, on the CPU, with a GPU's scheduling, and on a GPU."""

import gc
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastlm
from fastlm import Generator
from fastlm.generation import engine, shared_pages
from fastlm.generation.step import DecodeStep
from fastlm.models.settings import MAX_SIZE
from tests import generating
from tests.generating import pool_of, tokens_of
from tests.tiny_models import (
    CONFIGS,
    CONTEXT,
    START,
    VOCAB_SIZE,
    RunAheadQueue,
    greedy,
    prompts_of,
    tiny_model,
)

device, model = generating.device, generating.model


@pytest.mark.parametrize("family", CONFIGS)
def test_an_uneven_batch_gives_what_each_prompt_gives_alone(family, device):
    model = tiny_model(family).to(device)
    prompts = prompts_of(1, 60, 2, 9, 12, 130)
    counts = [3, 8, 0, 5, 8, 2]
    penalties = [1.0, 1.5, 1.0, 0.7, 3.0, 1.0]
    completions = Generator(model).generate(
        prompts, max_new_tokens=counts, repetition_penalty=penalties, ignore_eos=True
    )
    assert tokens_of(completions) == [
        greedy(model, *case) for case in zip(prompts, counts, penalties, strict=True)
    ]
    assert {(completion.text, completion.finish_reason) for completion in completions} == {("", "length")}


def test_an_end_token_finishes_its_row_and_leaves_the_others_alone(model):
    prompts = prompts_of(5, 61, 20)
    expected = [greedy(model, prompt, 12) for prompt in prompts]
    end = expected[1][3]
    model.generation_config = {"eos_token_id": end}
    generator = Generator(model)
    for completion, tokens in zip(generator.generate(prompts, max_new_tokens=12), expected, strict=True):
        assert completion.token_ids == (tokens[: tokens.index(end) + 1] if end in tokens else tokens)
        assert completion.finish_reason == ("stop" if end in tokens else "length")
    assert tokens_of(generator.generate(prompts, max_new_tokens=12, ignore_eos=True)) == expected
    assert pool_of(generator).pages_in_use == 0


def test_a_seeded_token_is_sample_at_the_steps_offset(model):
    (tokens,) = prompts_of(6)
    options = {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 7}
    completion = Generator(model).generate(tokens, max_new_tokens=8, **options)
    for step, token in enumerate(completion.token_ids):
        logits = model(torch.tensor([tokens], device=model.device)).logits[:, -1].detach()
        assert token == fastlm.sample(logits, offset=step, **options).item()
        tokens.append(token)


def test_seeds_belong_to_their_prompts(model):
    generator = Generator(model, max_batch_size=3)
    prompts = prompts_of(4, 9, 2, 7)
    options = {"max_new_tokens": 8, "top_p": 0.95}
    alone = [
        generator.generate(prompt, seed=2**63 - 2 + index, **options) for index, prompt in enumerate(prompts)
    ]
    assert generator.generate(prompts, seed=2**63 - 2, **options) == alone
    assert generator.generate(prompts[::-1], seed=range(2**63 + 1, 2**63 - 3, -1), **options) == alone[::-1]
    torch.manual_seed(3)
    first, second = generator.generate([prompts[0]] * 2, **options)
    assert first != second
    torch.manual_seed(3)
    assert generator.generate([prompts[0]] * 2, **options) == [first, second]


def test_extreme_options_are_argmax(model):
    (prompt,) = prompts_of(5)
    completions = Generator(model).generate(
        [prompt] * 4,
        max_new_tokens=4,
        temperature=[1e-60, 2, 1, 1],
        top_k=[10**30, 1, None, None],
        top_p=[None, None, 1e-60, None],
        min_p=[None, None, None, 1],
    )
    assert tokens_of(completions) == [greedy(model, prompt, 4)] * 4


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_end_of_the_context(family, device):
    model = tiny_model(family, eos_token_id=None).to(device)
    generator = Generator(model)
    full, nearly, short, beyond = prompts_of(CONTEXT, CONTEXT - 3, 4, CONTEXT + 1)
    completions = generator.generate([full, nearly, short], max_new_tokens=6)
    assert tokens_of(completions) == [
        greedy(model, full, 1),
        greedy(model, nearly, 4),
        greedy(model, short, 6),
    ]
    assert [completion.finish_reason for completion in completions] == ["context", "context", "length"]
    with pytest.raises(
        ValueError, match=f"prompt 1 has {CONTEXT + 1} tokens; the model's context is {CONTEXT}"
    ):
        generator.stream([short, beyond])


def test_memory_follows_the_tokens_in_use(device, monkeypatch):
    monkeypatch.setattr(shared_pages, "LONGEST_RUN", 8)
    model = tiny_model(max_position_embeddings=MAX_SIZE, eos_token_id=None).to(device)
    generator = Generator(model, max_batch_size=2)
    generator.generate(prompts_of(*[3] * 9), max_new_tokens=2)
    assert pool_of(generator).capacity == 2
    (prompt,) = prompts_of(118)
    stream = generator.stream(prompt, max_new_tokens=10**5, repetition_penalty=1.2)
    assert [next(stream).token_ids[0] for _ in range(20)] == greedy(model, prompt, 20, 1.2)
    assert pool_of(generator).capacity == 3


def test_stale_cache_contents_never_reach_a_result(model):
    generator = Generator(model, reuse_prefixes=False)
    prompts = prompts_of(3, 5, 70)
    expected = generator.generate(prompts, max_new_tokens=4)
    pool = pool_of(generator)
    with generator._engine.queue.active():
        for storage in pool.keys + pool.values:
            storage.fill_(math.nan)
    assert generator.generate(prompts, max_new_tokens=4) == expected


def test_steps_are_kept_from_call_to_call(model, monkeypatch):
    generator = Generator(model)
    generator.generate(prompts_of(5), max_new_tokens=8)
    monkeypatch.setattr(generator._engine.queue, "capture", None)
    (prompt,) = prompts_of(9)
    generator.generate(prompt, max_new_tokens=3, temperature=0.5, top_k=5, seed=1)
    assert generator.generate(prompt, max_new_tokens=5).token_ids == greedy(model, prompt, 5)


def test_the_host_keeps_steps_queued_but_none_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(engine, "queue_for", RunAheadQueue)
    lengths = []
    run = DecodeStep.run
    monkeypatch.setattr(
        DecodeStep, "run", lambda step: lengths.append(step.layout.lengths.tolist()) or run(step)
    )
    stream = Generator(tiny_model()).stream(prompts_of(1, 2, 3), max_new_tokens=4, ignore_eos=True)
    next(stream)
    assert lengths == [[0, 0, 0, 0], [1, 2, 3, 0], [2, 3, 4, 0], [3, 4, 5, 0]]
    list(stream)
    assert lengths[4:] == [[4, 5, 6, 0]]


def test_interleaved_streams(model):
    generator = Generator(model)
    prompts = prompts_of(4, 7, 100, 5)  # the third makes the cache grow under the others
    options = {"max_new_tokens": 12, "temperature": 1.0, "seed": 5, "repetition_penalty": 1.1}
    expected = [Generator(model).generate(prompt, **options).token_ids for prompt in prompts]
    streams = [generator.stream(prompt, **options) for prompt in prompts]
    turns = [index for index in range(len(prompts)) for _ in range(12)]
    random.Random(0).shuffle(turns)
    tokens = [[] for _ in prompts]
    for index in turns:
        tokens[index] += next(streams[index]).token_ids
        assert torch.is_grad_enabled()
    assert tokens == expected


def test_threads_share_a_generator(model):
    prompts = prompts_of(4, 7, 100, 5, 66, 3, 8, 2)
    expected = [greedy(model, prompt, 10) for prompt in prompts]
    generator = Generator(model)
    with ThreadPoolExecutor(4) as threads:
        completions = list(threads.map(lambda prompt: generator.generate(prompt, max_new_tokens=10), prompts))
    assert tokens_of(completions) == expected
    assert pool_of(generator).pages_in_use == 0


def test_a_reader_that_leaves_early_frees_the_cache(model):
    generator = Generator(model)
    prompts = prompts_of(4, 70)
    expected = generator.generate(prompts, max_new_tokens=6)
    for leave in (lambda stream: stream.close(), lambda stream: None):
        stream = generator.stream(prompts, max_new_tokens=6)
        next(stream)
        assert pool_of(generator).pages_in_use == 3
        leave(stream)
        del stream
        gc.collect(0)
        assert pool_of(generator).pages_in_use == 0
    assert generator.generate(prompts, max_new_tokens=6) == expected


def test_an_error_part_way_reaches_the_reader(model):
    prompt, other = prompts_of(4, 6)
    expected = greedy(model, prompt, 3)
    assert expected[2] not in prompt + expected[:2]
    with torch.no_grad():
        model.token_embedding[expected[2]] = math.nan
    generator = Generator(model)
    stream = generator.stream(prompt, max_new_tokens=9, repetition_penalty=1.0001)
    assert [next(stream).token_ids[0] for _ in range(3)] == expected
    with pytest.raises(RuntimeError, match="new token 3 of the prompt are NaN"):
        next(stream)
    assert pool_of(generator).pages_in_use == 0
    assert generator.generate(other, max_new_tokens=3).token_ids == greedy(model, other, 3)


def test_the_snapshot_changes_only_on_refresh(model):
    generator = Generator(model)
    (prompt,) = prompts_of(5)
    before = greedy(model, prompt, 6)
    stream = generator.stream(prompt, max_new_tokens=6)
    first = next(stream)
    for value in model.parameters():
        value.data.copy_(value.data.flip(0))
    assert generator.generate(prompt, max_new_tokens=6).token_ids == before
    generator.refresh()
    assert generator.generate(prompt, max_new_tokens=6).token_ids == greedy(model, prompt, 6) != before
    assert [chunk.token_ids[0] for chunk in [first, *stream]] == before


def test_the_callers_torch_modes_change_nothing(device):
    model = tiny_model("gpt2", eos_token_id=None).to(device)
    (prompt,) = prompts_of(5)
    expected = greedy(model, prompt, 6)
    with torch.inference_mode(), torch.autocast(device):
        generator = Generator(model.train())
        assert generator.generate(prompt, max_new_tokens=6).token_ids == expected
        score = generator.score(prompt, [expected])
    assert generator.generate(prompt, max_new_tokens=6).token_ids == expected
    assert generator.score(prompt, [expected]) == score


def test_score_and_perplexity(model, monkeypatch):
    generator = Generator(model)
    (tokens,) = prompts_of(201)

    def log_probabilities(ids):
        ids = torch.tensor([ids], device=model.device)
        return model(ids).logits[0, :-1].double().log_softmax(-1).gather(1, ids[0, 1:, None]).flatten()

    each = log_probabilities(tokens)
    scores = generator.score(tokens[:55], [tokens[55:56], tokens[55:], []])
    assert scores == pytest.approx([each[54].item(), each[54:].sum().item(), 0], rel=1e-4)
    monkeypatch.setattr("fastlm.generation.generator.SCORED_TOGETHER", 128)
    for context in (40, 100, 150):
        windows = torch.cat(
            [log_probabilities(tokens[start : start + context]) for start in range(0, 201, context)]
        )
        assert generator.perplexity(tokens, context) == pytest.approx(
            (-windows.mean()).exp().item(), rel=1e-4
        )
    assert pool_of(generator).pages_in_use == 0


def test_the_forms_of_a_prompt():
    model = tiny_model()
    generator = Generator(model)
    expected = generator.generate([START, 9], max_new_tokens=3)
    assert generator.generate(torch.tensor([START, 9]), max_new_tokens=3) == expected
    assert generator.generate(torch.tensor([[START, 9]]).numpy(), max_new_tokens=3) == [expected]
    assert generator.generate([[]], max_new_tokens=3)[0].token_ids == greedy(model, [START], 3)
    assert generator.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (5, {}, TypeError, "the prompt is a int"),
        ("text", {}, ValueError, "needs a tokenizer"),
        ([5, VOCAB_SIZE], {}, ValueError, f"the prompt holds {VOCAB_SIZE}"),
        ([[5], [-1]], {}, ValueError, "prompt 1 holds -1"),
        ([5.0], {}, ValueError, "the prompt holds 5.0"),
        ([5], {"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ([5], {"temperature": -0.1}, ValueError, "temperature is -0.1"),
        ([5], {"temperature": math.nan}, ValueError, "temperature is nan"),
        ([5], {"temperature": [1.0]}, ValueError, r"temperature is \[1.0\]"),
        ([5], {"top_k": 0}, ValueError, "top_k is 0"),
        ([5], {"top_k": 2.5}, ValueError, "top_k is 2.5"),
        ([5], {"top_p": 0}, ValueError, "top_p is 0"),
        ([5], {"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ([5], {"min_p": 2}, ValueError, "min_p is 2"),
        ([5], {"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ([5], {"seed": 2**64}, ValueError, "seed is"),
        ([5], {"stop": ""}, ValueError, "none of them empty"),
        ([5], {"stop": "."}, ValueError, "stop strings need a tokenizer"),
        ([[5], [6]], {"top_p": [0.5]}, ValueError, "top_p has 1 values"),
        ([5], {"do_sample": True}, TypeError, "do_sample is not an option"),
    ],
)
def test_bad_input_raises_before_the_first_read(prompt, options, error, message):
    with pytest.raises(error, match=message):
        Generator(tiny_model()).stream(prompt, **options)


def test_bad_input_to_score_and_perplexity():
    generator = Generator(tiny_model())
    with pytest.raises(TypeError, match="continuations is a str"):
        generator.score([5], "text")
    with pytest.raises(ValueError, match=f"with continuation 0 has {CONTEXT + 1} tokens"):
        generator.score([5], [[5] * CONTEXT])
    with pytest.raises(ValueError, match=f"context is 1024; expected an integer from 2 to {CONTEXT}"):
        generator.perplexity([5, 6])
    with pytest.raises(ValueError, match="the text has 1 tokens"):
        generator.perplexity([5], 8)
