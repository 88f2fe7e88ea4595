"""Speculation, the number of threads, log-probabilities and logits processors."""

import pickle

import pytest
import torch

from fastlm import Generator
from fastlm.generation.decoder import Decoder
from fastlm.generation.drafts import Drafter
from fastlm.generation.team_size import TeamSize
from tests import generating
from tests.generating import pool_of
from tests.tiny_models import CONFIGS, greedy, prompts_of, tiny_model

device, model = generating.device, generating.model


@pytest.fixture
def widths(monkeypatch):
    """The rows for each sequence, in each step."""
    seen = []
    launch = Decoder._launch
    monkeypatch.setattr(
        Decoder, "_launch", lambda self, run: seen.append(1 + len(run.drafts[0])) or launch(self, run)
    )
    return seen


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 3])
def test_drafts_change_no_token(family, dtype, batch, widths, monkeypatch):
    model = tiny_model(family, eos_token_id=None).to(dtype)
    prompts = prompts_of(50, 7, 120)[:batch]
    options = {"max_new_tokens": 90, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 2, "logprobs": True}
    expected = Generator(model, speculate=False).generate(prompts, **options)
    assert widths == [1] * 90
    texts = {each[0]: each + done.token_ids for each, done in zip(prompts, expected, strict=True)}

    def mostly_right(_, tokens, length):
        ahead = enumerate(texts[tokens[0]][len(tokens) :][:length], len(tokens))
        return [token if place % 11 else 4 for place, token in ahead]

    monkeypatch.setattr(Drafter, "length", lambda _, tokens: (3, 7, 15, 0)[len(tokens) % 4])
    monkeypatch.setattr(Drafter, "draft", mostly_right)
    widths.clear()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(batch)
        completions = Generator(model).generate(prompts, **options)
    finally:
        torch.set_num_threads(threads)
    assert completions == expected
    assert [each.logprobs for each in completions] == [each.logprobs for each in expected]
    assert len(widths) < 60


def test_a_text_that_repeats_takes_few_steps_and_ends_where_it_should(widths):
    model = tiny_model(eos_token_id=None)
    with torch.no_grad():
        for (
            layer
        ) in model.layers:  # each token then follows from the last alone, so the text comes to a cycle
            layer.output.weight.zero_()
    assert Generator(model).generate([5], max_new_tokens=201).token_ids == greedy(model, [5], 201)
    assert len(widths) < 70
    assert max(widths) == 16


def test_the_drafter_follows_the_longest_context_and_backs_off():
    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 9, 5, 6, 0, 5, 6, 0, 1, 2, 3, 4]
    drafter = Drafter()
    assert drafter.length(tokens[:-1]) == 0
    assert drafter.length(tokens) == 3
    assert drafter.draft(tokens, 5) == [5, 6, 7, 8, 9]
    tokens += [99, 6, 7, 8, 9]
    assert drafter.length(tokens) == 0, "the miss has doubled the streak that it takes"
    assert drafter.length([*tokens, 5, 6]) == 7


def test_a_starved_team_shrinks_to_its_fastest_size_and_grows_back():
    team, now = TeamSize(), 0.0

    def sizes(steps, seconds, worked_share):
        nonlocal now
        chosen = []
        for _ in range(steps):
            chosen.append(threads := team.choose(8, now))
            now += seconds[threads]
            team.note(threads, seconds[threads], seconds[threads] * worked_share, now)
        return chosen

    quiet = {8: 1, 4: 2, 2: 4, 1: 8}
    assert sizes(9, quiet, 1) + sizes(1, {8: 50}, 0.1) + sizes(9, quiet, 1) == [8] * 19
    assert sizes(300, {8: 100, 4: 40, 2: 8, 1: 16}, 0.4).count(2) > 250
    assert sizes(600, quiet, 1)[-50:] == [8] * 50


def test_log_probabilities_are_those_of_score(model):
    generator = Generator(model)
    prompts = prompts_of(5, 70)
    options = {"max_new_tokens": 6, "temperature": 0.7, "repetition_penalty": 1.5, "seed": 0}
    without, completion = generator.generate(prompts, logprobs=[False, True], **options)
    _, tokens, _ = completion
    assert without.logprobs is None
    each = [generator.score(prompts[1] + tokens[:end], [[token]])[0] for end, token in enumerate(tokens)]
    assert completion.logprobs == pytest.approx(each, abs=1e-4)
    assert pickle.loads(pickle.dumps(completion)).logprobs == completion.logprobs
    assert generator.generate([5], max_new_tokens=0, logprobs=True).logprobs == []


def test_processors_agree_with_transformers_and_touch_only_their_prompt(model):
    from transformers import RepetitionPenaltyLogitsProcessor

    generator = Generator(model)
    prompts = prompts_of(30, 9)
    options = {"max_new_tokens": 12, "temperature": 0.8, "seed": 4}
    expected = generator.generate(prompts, repetition_penalty=[1, 3.0], **options)
    assert expected != generator.generate(prompts, **options)
    processors = [None, [RepetitionPenaltyLogitsProcessor(3.0)]]
    assert generator.generate(prompts, logits_processors=processors, **options) == expected


def test_a_processor_that_fails_ends_its_own_call_alone(model):
    generator = Generator(model)
    (prompt,) = prompts_of(5)
    bystander = generator.stream(prompt, max_new_tokens=12)
    chunks = [next(bystander)]
    for processor, error, message in [
        (lambda ids, logits: 1 / 0, ZeroDivisionError, "division"),
        (lambda ids, logits: None, TypeError, "result is a NoneType"),
        (lambda ids, logits: logits[0], ValueError, "result has shape"),
        (lambda ids, logits: logits - torch.inf, RuntimeError, "left no token"),
        (lambda ids, logits: generator.generate([5]), RuntimeError, "called the Generator that it runs in"),
    ]:
        with pytest.raises(error, match=message):
            generator.generate(prompt, logits_processors=processor)
    assert [chunk.token_ids[0] for chunk in [*chunks, *bystander]] == greedy(model, prompt, 12)
    assert pool_of(generator).pages_in_use == 0
