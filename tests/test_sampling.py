import math
import random

import pytest
import torch

import fastlm
from fastlm.ops.sampling import sample_unchecked
from fastlm.options import SamplingOptions
from fastlm.reference.philox import philox
from fastlm.reference.sampling import uniform
from fastlm.validation.sampling import assert_samples, check_row_options, check_sampling
from tests.support import assert_values, at_full_speed, cases, on_cpu, on_gpu, only, seeds


@cases("sampling")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("sample", "sampling_probs")


@seeds(18, on_triton=2)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    width = int(2 ** draw.uniform(1, 13))
    check_sampling(
        target.random_trial(seed),
        draw.randint(1, 3),
        width,
        spread=draw.choice([0.01, 1, 8]),
        layout=draw.choice(["contiguous", "unaligned"]),
        temperature=draw.choice([0.3, 1.0, 4.0]),
        top_k=draw.choice([None, draw.randint(1, width)]),
        top_p=draw.choice([1.0, draw.random()]),
        min_p=draw.choice([0.0, draw.random() ** 4]),
        seed=draw.getrandbits(63),
        offset=draw.getrandbits(40),
    )


@only("reference", "cpu", "cuda", "triton-gpu")
@pytest.mark.parametrize("spread", [0.1, 4.0], ids=["flat", "peaked"])
def test_one_vocabulary_wide_row(target, dtype, spread):
    check_sampling(target.trial(dtype), 1, 151936, spread, top_p=0.9, temperature=0.8)


@on_gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 262144), (16, 128256), (256, 128256)])
def test_vocabulary_wide_rows(target, dtype, rows, width):
    check_sampling(target.trial(dtype), rows, width, top_p=0.9)
    check_sampling(target.trial(dtype), rows, width, 0.5, top_k=20000, top_p=0.95, min_p=0.01)


@at_full_speed
def test_wide_rows_with_their_own_options(target):
    check_row_options(target.trial(torch.bfloat16), 50257)


@on_gpu
def test_over_2_to_the_31_elements(target):
    logits = torch.zeros(2**14 + 1, 2**17, dtype=torch.bfloat16, device=target.device)
    logits[-1, -2] = 100
    assert fastlm.sample(logits, top_p=0.9)[-1] == 2**17 - 2


@at_full_speed
@pytest.mark.parametrize("seeding", ["one seed", "row seeds", "offsets", "unseeded"])
def test_chi_square(target, seeding):
    draws = 65537
    probs = torch.tensor([0.1, 0.3, 0.02, 0.2, 0.15, 0.03, 0.2])
    counter = torch.arange(draws, device=target.device)
    seed, offset = {"one seed": (1, 0), "row seeds": (counter, 0), "offsets": (counter * 0, counter)}.get(
        seeding, (None, None)
    )
    torch.manual_seed(0)
    tokens = fastlm.sample(
        probs.log().to(target.device).expand(draws, 7), top_p=0.9, seed=seed, offset=offset
    )
    counts = tokens.cpu().bincount(minlength=7)
    kept = probs >= 0.1
    expected = probs[kept] / 0.95 * draws
    assert counts[~kept].sum() == 0
    # With 4 degrees of freedom, chance exceeds this once in 10,000 seeds.
    assert ((counts[kept] - expected) ** 2 / expected).sum() < 23.5


@only("cpu", "triton-gpu", "cuda-gpu")
def test_an_impossible_token_is_never_drawn(target):
    logits = torch.full((1, 151936), -math.inf, dtype=torch.float16, device=target.device)
    logits[0, 77777] = 0
    assert (fastlm.sample(logits.expand(10000, -1), seed=0, offset=0) == 77777).all()


def test_ties_go_to_the_lower_id(target, dtype):
    tensor = target.trial(dtype).tensor
    assert fastlm.sample(tensor([2, 2, 1, 2]), top_k=1) == 0
    assert fastlm.sample(tensor([-1, -0.0, 0.0, -0.0]), temperature=0) == 1
    assert_values(fastlm.sampling_probs(tensor([5, 5, 5, 5]), top_p=0.5), [0.5, 0.5, 0, 0])
    assert_values(fastlm.sampling_probs(tensor([-0.0, 0.0, -0.0, 0.0]), top_k=2), [0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"temperature": 1e-300}, {"top_p": 1e-9}, {"min_p": 1}], ids=str
)
def test_extreme_options_give_the_argmax(target, options):
    logits = target.trial().tensor([1, 3, 2.9999, -math.inf])
    assert_values(fastlm.sampling_probs(logits, **options), [0, 1, 0, 0])
    assert fastlm.sample(logits, **options) == 1


def test_an_integer_temperature_and_a_huge_top_k(target):
    logits = target.trial().tensor([0, 2 * math.log(3), 0, -math.inf])
    assert_values(fastlm.sampling_probs(logits, temperature=2, top_k=10**30), [0.2, 0.6, 0.2, 0], 1e-6)


@pytest.mark.parametrize("step", [0, 1], ids=["equal", "adjacent"])
def test_the_threshold_search_ends_on_the_exact_set(target, step):
    order = target.trial().uniform(1, 1000).argsort().int()
    logits = (order * step + 0x3F800000).view(torch.float32)
    assert_samples(logits, top_k=333)
    assert_samples(logits, top_p=0.4005)


def test_a_seeded_row_is_the_same_in_any_batch(target):
    trial = target.trial()
    logits = trial.normal(6, 1000)
    row_seeds = trial.tensor([11, 12, 13, 14, 15, 16], torch.int64)
    first = fastlm.sample(logits[:4], seed=row_seeds[:4], offset=9)
    order = [5, 3, 2, 4, 1, 0]
    second = fastlm.sample(logits[order], seed=row_seeds[order], offset=9)
    assert first.tolist() == second[[5, 4, 2, 1]].tolist()


def test_torch_governs_unseeded_draws(target):
    logits = torch.zeros(2, 1, 1000, device=target.device)
    torch.manual_seed(1)
    first, second = fastlm.sample(logits), fastlm.sample(logits)
    torch.manual_seed(1)
    assert first.shape == (2, 1)
    assert torch.equal(fastlm.sample(logits), first) and not torch.equal(first, second)


def test_a_bad_row_gives_minus_one_when_unchecked(target):
    trial = target.trial()
    logits = trial.tensor([[0, math.nan], [math.inf, 0], [-math.inf, -math.inf], [0, 99], [0, 99]])
    options = SamplingOptions(1.0, 2, trial.tensor([1, 1, 1, 1, 1.5]), 0.0)
    assert sample_unchecked(logits, options).tolist() == [-1, -1, -1, 1, -1]


@on_cpu
@pytest.mark.parametrize("operation", [fastlm.sample, fastlm.sampling_probs])
def test_a_bad_row_raises_on_the_cpu(target, operation):
    with pytest.raises(ValueError, match="row 1 of logits holds NaN"):
        operation(torch.tensor([[0, 1], [0, math.nan]]))


def test_no_rows(target):
    logits = target.trial().normal(0, 5)
    assert fastlm.sample(logits).shape == (0,)
    assert fastlm.sampling_probs(logits).shape == (0, 5)


@pytest.mark.parametrize(
    ("seed", "word", "expected"),
    [
        (0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, 0xFFFFFFFF, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_published_answers(seed, word, expected):
    assert [int(result) for result in philox(torch.tensor(seed), (torch.tensor(word),) * 4)] == expected


def test_the_random_number_is_the_first_53_bits():
    assert uniform(torch.zeros(1, 1), SamplingOptions(1.0, 1, 1.0, 0.0)) == (0x6627E8D5E169C58D >> 11) / 2**53


def test_a_seed_is_64_bits_signed_or_not():
    logits = torch.zeros(8, 1000)
    assert torch.equal(
        fastlm.sample(logits, seed=2**64 - 1, offset=0), fastlm.sample(logits, seed=-1, offset=0)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"logits": torch.ones(2, 0)}, ValueError, "at least one logit"),
        ({"temperature": -1}, ValueError, "temperature is -1.0"),
        ({"top_k": 0}, ValueError, "top_k is 0; expected at least 1"),
        ({"top_k": 2.5}, TypeError, "top_k is a float"),
        ({"top_k": torch.tensor([1, 0])}, ValueError, "top_k holds 0"),
        ({"top_p": 0}, ValueError, r"top_p is 0.0; expected a number in \(0, 1\]"),
        ({"top_p": math.nan}, ValueError, "top_p is nan"),
        ({"top_p": torch.tensor([0.5, 1.5])}, ValueError, "top_p holds 1.5"),
        ({"min_p": torch.zeros(3)}, ValueError, "one value for each row"),
        ({"seed": 1}, ValueError, "offset is None"),
        ({"seed": 2**64, "offset": 0}, ValueError, "seed is 18446744073709551616"),
        ({"seed": torch.tensor(1), "offset": 0}, ValueError, "one seed for each row"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        fastlm.sample(**{"logits": torch.ones(2, 4), **changes})
