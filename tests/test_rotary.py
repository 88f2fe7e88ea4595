import random

import pytest
import torch

import fastlm
from fastlm.validation.rows import check_rotary
from tests.support import assert_values, cases, not_cuda, only, seeds


@cases("rotary")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("rotary")


@not_cuda
@seeds(12, on_triton=3)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    size = draw.randint(2, 200)
    check_rotary(
        target.random_trial(seed),
        *(draw.randint(1, 2), draw.randint(1, 3), draw.randint(1, 20), size),
        pairs=draw.choice([size // 2, draw.randint(1, size // 2)]),
        interleaved=draw.random() < 0.5,
        batched=draw.random() < 0.5,
        layout=draw.choice(["contiguous", "heads inside", "unaligned", "negated"]),
    )


@only("cpu", "triton-gpu")
def test_65536_batches(target):
    check_rotary(target.trial(torch.bfloat16), 65537, 1, 2, 4, pairs=2)


@not_cuda
@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])])
def test_a_quarter_turn(target, interleaved, expected):
    tensor = target.trial().tensor
    out = fastlm.rotary(
        tensor([[[[1, 2, 3, 4, 5]]]]), tensor([[0, 0]]), tensor([[1, 1]]), interleaved=interleaved
    )
    assert_values(out, expected)


@pytest.mark.parametrize(("length", "pairs"), [(0, 2), (3, 0)])
def test_nothing_to_rotate(target, length, pairs):
    x = target.trial().normal(1, 2, length, 4)
    table = target.trial().normal(length, pairs)
    assert torch.equal(fastlm.rotary(x, table, table), x)


def test_the_tables_get_gradients():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((1, 2, 3, 5), (3, 2), (3, 2))
    ]
    assert torch.autograd.gradcheck(fastlm.rotary, inputs)


@pytest.mark.parametrize(
    ("x", "cos", "sin", "message"),
    [
        ((2, 3, 8), (3, 4), (3, 4), r"expected \[B,H,L,D\]"),
        ((2, 1, 3, 8), (3, 5), (3, 5), "R <= 4"),
        ((2, 1, 3, 8), (4, 4), (4, 4), r"cos has shape \[4, 4\]"),
        ((2, 1, 3, 8), (3, 4), (2, 3, 4), "sin has shape"),
    ],
)
def test_bad_input(x, cos, sin, message):
    with pytest.raises(ValueError, match=message):
        fastlm.rotary(torch.ones(x), torch.ones(cos), torch.ones(sin))
