import math
import random

import pytest
import torch

import fastlm
from fastlm.validation.rows import check_softmax
from tests.support import assert_values, at_full_speed, cases, not_cuda, on_gpu, only, seeds


@cases("softmax")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("softmax")


@seeds(18, on_triton=3)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    check_softmax(
        target.random_trial(seed),
        draw.randint(1, 5),
        int(2 ** draw.uniform(2, 15)),
        log=draw.random() < 0.5,
        temperature=draw.choice([1.0, 0.6, 3.0]),
        holes=draw.random() < 0.5,
        layout=draw.choice(["contiguous", "padded", "unaligned", "every other"]),
    )


@at_full_speed
def test_many_rows(target):
    check_softmax(target.trial(torch.bfloat16), 65537, 7, temperature=0.5)


@on_gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 128256), (256, 128256), (40, 262144), (300, 151935)])
def test_vocabulary_wide_rows(target, dtype, rows, width):
    check_softmax(target.trial(dtype), rows, width, temperature=0.7)


@on_gpu
def test_over_2_to_the_31_elements(target):
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device=target.device)
    x[-1, -1] = 200
    assert_values(fastlm.softmax(x)[-1], [0] * 4095 + [1])


@pytest.mark.parametrize("temperature", [1e-30, 1e-40, 1e-300])
def test_a_tiny_temperature_shares_among_the_largest(target, dtype, temperature):
    x = target.trial(dtype).tensor([3, -math.inf, 3, 2.5, -7])
    assert_values(fastlm.softmax(x, temperature=temperature), [0.5, 0, 0.5, 0, 0], 1e-7)


def test_an_integer_temperature(target):
    x = target.trial().tensor([0, 2 * math.log(3)])
    assert_values(fastlm.softmax(x, temperature=2), [0.25, 0.75], 1e-6)


@pytest.mark.parametrize("operation", [fastlm.softmax, fastlm.log_softmax])
def test_rows_without_an_answer_are_nan(target, dtype, operation):
    x = target.trial(dtype).tensor([[0, math.nan, 1], [0, math.inf, 1], [-math.inf] * 3, [0, 1, 2]])
    assert operation(x).isnan().sum(1).tolist() == [3, 3, 3, 0]


@pytest.mark.parametrize("dim", [0, 1, 2, -2])
@pytest.mark.parametrize("keepdim", [False, True])
def test_any_dimension(target, dim, keepdim):
    x = target.trial().normal(3, 4, 5)
    temperature = x.abs().mean(dim, keepdim=True) + 0.5
    out = fastlm.softmax(x, dim, temperature=temperature if keepdim else temperature.squeeze(dim))
    torch.testing.assert_close(out, torch.softmax(x / temperature, dim))
    assert out.is_contiguous()


@only("cpu")
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 70, 37), 1), ((5, 1100), 0), ((20000, 3), -2), ((2, 1, 3, 2), 1)]
)
def test_along_columns(target, dtype, log, shape, dim):
    trial = target.trial(dtype)
    ours, theirs = (fastlm.log_softmax, torch.log_softmax) if log else (fastlm.softmax, torch.softmax)
    trial.compare(
        lambda x: ours(x, dim, temperature=0.7),
        lambda x: theirs(x / 0.7, dim),
        {"x": trial.normal(*shape, scale=3)},
    )
    assert target.calls == {"softmax_columns": 2}


@only("cpu")
def test_special_columns_and_their_neighbours(target):
    x = torch.tensor([[0, -math.inf, 1, math.nan, math.inf, 3e38], [1, -math.inf, -math.inf, 0, 0, -3e38]])
    for temperature in (1.0, 1e-40):
        out = fastlm.softmax(x, 0, temperature=temperature)
        assert_values(out, fastlm.softmax(x.T, temperature=temperature).T, 1e-7)
        assert torch.equal(out[:, :1], fastlm.softmax(x[:, :1], 0, temperature=temperature))


@not_cuda
def test_one_learnt_temperature_and_an_expanded_gradient(target):
    x = target.trial().normal(3, 7)
    temperature = target.trial().tensor(0.7).requires_grad_()
    (actual,) = torch.autograd.grad(fastlm.log_softmax(x, temperature=temperature).sum(), temperature)
    (expected,) = torch.autograd.grad(torch.log_softmax(x / temperature, 1).sum(), temperature)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@on_gpu
def test_a_bad_temperature_tensor_gives_nan_on_a_gpu(target):
    trial = target.trial()
    out = fastlm.softmax(trial.normal(3, 7), temperature=trial.tensor([1, 0, -1]))
    assert out.isnan().sum(1).tolist() == [0, 7, 7]


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), ()])
def test_empty_and_scalar(target, shape):
    x = target.trial().normal(*shape)
    torch.testing.assert_close(fastlm.softmax(x, temperature=0.5), torch.ones_like(x))


@only("cpu")
def test_a_row_does_not_depend_on_the_others(target, dtype):
    x = target.trial(dtype).normal(9, 50257)
    assert torch.equal(fastlm.softmax(x)[5], fastlm.softmax(x[5]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.ones(2, 4, dtype=torch.int32)}, TypeError, "x has dtype torch.int32"),
        ({"dim": 2}, ValueError, r"dim is 2; expected an integer in \[-2, 1\]"),
        ({"dim": None}, TypeError, "dim is a NoneType"),
        ({"temperature": 0}, ValueError, "temperature is 0.0; expected a finite number above 0"),
        ({"temperature": math.inf}, ValueError, "temperature is inf"),
        ({"temperature": "1"}, TypeError, "temperature is a str"),
        ({"temperature": torch.tensor([1.0, -2.0])}, ValueError, "temperature holds -2.0"),
        ({"temperature": torch.ones(4)}, ValueError, r"one value for each row, \[2\]"),
        ({"temperature": torch.ones(2, 4)}, ValueError, "one value for each row"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        fastlm.softmax(**{"x": torch.ones(2, 4), **changes})
