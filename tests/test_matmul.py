"""The CPU's product of plain weights, forward and backward."""

import random

import pytest
import torch
from torch.nn import functional

import fastlm
from fastlm.ops.matmul import add_matmul
from fastlm.validation import assert_accurate
from fastlm.validation.rows import check_linear
from tests.support import assert_values, cases, only, seeds

LAYOUTS = ("contiguous", "transposed", "unaligned", "every other", "negated")


@cases("matmul")
@only("cpu")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.calls == {"matmul": 3}


@only("cpu")
@seeds(18, on_triton=0)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    rows, features, width = (draw.randint(1, draw.choice([9, 70, 1100])) for _ in range(3))
    options = {"bias": draw.random() < 0.5, "layout": draw.choice(LAYOUTS)}
    check_linear(target.random_trial(seed), rows, features, width, packed=False, **options)
    assert target.calls["matmul"] == 3


@only("cpu")
@pytest.mark.parametrize(("depth", "columns"), [(300, 45), (300, 5), (7, 45)])
def test_half_precision_adds_into_float32(target, dtype, depth, columns):
    trial = target.trial(dtype)
    a, b = trial.normal(depth, 70).T, trial.normal(columns, depth)
    total = trial.normal(70, columns, dtype=torch.float32)
    exact, plain = total.double() + a.double() @ b.double().T, total + a.float() @ b.float().T
    add_matmul(total, a, b)
    assert_accurate(total, exact, plain)


@only("cpu")
def test_an_infinity_stays_in_its_row_and_column(target, dtype):
    x, weight = torch.ones(20, 33, dtype=dtype), torch.ones(33, 33, dtype=dtype)
    x[19, 32] = weight[32, 0] = torch.inf
    expected = torch.full((20, 33), 33.0)
    expected[19] = expected[:, 32] = torch.inf
    for rows in (slice(None), slice(18, None)):
        assert_values(fastlm.linear(x[rows], weight), expected[rows])


@only("cpu")
@pytest.mark.parametrize("shape", [(8,), (2, 3, 8)])
def test_the_gradient_of_a_sum_and_a_result_changed_in_place(target, shape):
    inputs = [target.trial().normal(*size).requires_grad_() for size in (shape, (5, 8), (5,))]
    results = (linear(*inputs).relu_().sum() for linear in (fastlm.linear, functional.linear))
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs) for result in results))


@only("cpu")
@pytest.mark.parametrize(("rows", "features", "outputs"), [(1, 300, 1100), (3, 33, 31), (8, 17000, 70)])
def test_few_rows_on_a_transposed_weight_give_the_bits_of_many(target, dtype, rows, features, outputs):
    trial = target.trial(dtype)
    x, weight, bias = trial.normal(40, features), trial.normal(features, outputs).T, trial.normal(outputs)
    assert torch.equal(fastlm.linear(x[:rows], weight, bias), fastlm.linear(x, weight, bias)[:rows])


@only("cpu")
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("features", "outputs"), [(1, 24), (9, 17), (33, 1100), (128, 45), (50, 3), (300, 8), (9000, 20)]
)
def test_shallow_and_narrow_products(target, dtype, layout, features, outputs):
    trial = target.trial(dtype)
    check_linear(trial, 75, features, outputs, packed=False, bias=True, layout=layout)
    x, weight, bias = trial.normal(75, features), trial.normal(outputs, features), trial.normal(outputs)
    x = x.T.contiguous().T if layout == "transposed" else x
    assert torch.equal(fastlm.linear(x[-2:], weight, bias), fastlm.linear(x, weight, bias)[-2:])
