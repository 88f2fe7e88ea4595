"""The CUDA kernel for many queries on Hopper. The other back ends meet these cases in test_attention.py."""

import math
import random

import pytest
import torch

import fastlm
from fastlm.validation import CASES, formulas
from fastlm.validation.attention import check_dense, check_packed
from tests.support import assert_values, only

pytestmark = only("cuda")
TABLE = [case for cases in CASES.values() for case in cases if "hopper" in case.backends]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def trial(request, target):
    trial = target.trial(request.param)
    if not trial.on_hopper:
        pytest.skip("needs a Hopper GPU")
    yield trial
    assert target.ran("attention")


def random_window(draw):
    return {
        "causal": draw.random() < 0.4,
        "window": tuple(draw.choice([None, draw.randint(0, 200)]) for _ in "lr"),
    }


@pytest.mark.parametrize("case", TABLE, ids=lambda case: case.name)
def test_case(trial, case):
    case.check(trial)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(trial, seed):
    draw = random.Random(f"{seed} {trial.dtype}")
    scale = 4 if trial.device.type == "cuda" else 1
    check_dense(
        trial,
        *(draw.randint(1, 2 * scale), (2 * scale, draw.randint(1, 2))),
        (draw.randint(17, 220 * scale), draw.randint(1, 400 * scale)),
        8 * draw.randint(1, 16),
        value_size=draw.choice([None, 8 * draw.randint(1, 16)]),
        layout=draw.choice(["contiguous", "heads inside", "padded"]),
        padding=draw.random() < 0.5,
        lse=True,
        **random_window(draw),
    )


@pytest.mark.parametrize("size", [64, 128])
def test_random_documents(trial, size):
    draw = random.Random(f"{size} {trial.dtype}")
    count = 70 if trial.device.type == "cuda" else 4
    documents = [(draw.choice([0, 1, draw.randint(2, 260)]), draw.randint(0, 260)) for _ in range(count)]
    check_packed(trial, (4, 2), [*documents, (200, 130)], size, **random_window(draw))


@only("cuda-gpu")
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"padding": True}], ids=["plain", "causal", "padding"]
)
def test_many_long_jobs(trial, size, options):
    check_dense(trial, 2, (10, 5), (2000, 4500), size, **options)


def test_nan_stays_out_of_other_documents(trial):
    q, k, v = trial.normal(3, 100, 1, 64)
    starts = trial.tensor([0, 40, 100], torch.int32)
    clean = fastlm.varlen_attention(q, k, v, starts, starts)
    q[40:] = k[40:] = v[40:] = math.nan
    out = fastlm.varlen_attention(q, k, v, starts, starts)
    assert torch.equal(out[:40], clean[:40])
    assert out[40:].isnan().all()


def test_nan_before_the_window_is_hidden(trial):
    q, (k, v) = trial.normal(1, 1, 20, 64), trial.normal(2, 1, 1, 200, 64)
    clean = fastlm.attention(q, k, v, window=(30, 0))
    k[:, :, :150] = v[:, :, :150] = math.nan
    assert torch.equal(fastlm.attention(q, k, v, window=(30, 0)), clean)


@pytest.mark.parametrize("size", [64, 128])
def test_every_warpgroup_waits_for_hidden_values_to_be_cleared(trial, size):
    """One warpgroup clears them for all, both inside the loop over tiles and after it."""
    q, (k, v) = trial.normal(1, 1, 192, size), trial.normal(2, 1, 1, 256, size)
    shown = torch.arange(256, device=trial.device) % 5 > 0
    clean = fastlm.attention(q, k, v, key_mask=shown[None])
    v[:, :, ~shown] = math.nan
    assert torch.equal(fastlm.attention(q, k, v, key_mask=shown[None]), clean)


def test_queries_that_see_no_key_give_zeros_even_if_nan(trial):
    q, (k, v) = trial.normal(1, 1, 300, 64), trial.normal(2, 1, 1, 2, 64)
    q[:, :, :299] = math.nan
    out, lse = fastlm.attention(q, k, v, causal=True, return_lse=True)
    assert_values(out[:, :, :298], 0)
    assert_values(lse[:, :, :298], -math.inf)
    assert out[:, :, 298].isnan().all()
    assert out[:, :, 299].isfinite().all()


def test_huge_equal_scores(trial):
    q = trial.tensor(30000).expand(1, 1, 20, 64).contiguous()
    v = torch.arange(20, device=trial.device).to(trial.dtype)[:, None].expand_as(q).contiguous()
    assert_values(fastlm.attention(q, q, v), 9.5)


@pytest.mark.parametrize("step", [0.02, 0.1, 4.0], ids=["slowly", "quickly", "hugely"])
def test_scores_that_keep_rising(trial, step):
    """Each tile of keys outgrows the last one's maximum by less than the kernel lets it lag, or by more."""
    q, (k, v) = trial.normal(1, 1, 20, 64), trial.normal(2, 1, 1, 600, 64)
    q[..., 0] = 8
    k[..., 0] = torch.arange(600, device=trial.device) * step
    trial.compare(
        lambda **tensors: fastlm.attention(**tensors, return_lse=True),
        formulas.attention,
        {"q": q, "k": k, "v": v},
    )
