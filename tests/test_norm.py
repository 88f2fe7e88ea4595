import math
import random

import pytest
import torch

import fastlm
from fastlm.validation.rows import check_norm
from tests.support import assert_values, at_full_speed, cases, not_cuda, on_gpu, only, seeds


@cases("norm")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("norm")


@seeds(18, on_triton=3)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    aligned = target.backend == "cuda"
    width = draw.randint(1, 300) * 8 if aligned else draw.randint(3, 2400)
    layout = draw.choice(
        ["contiguous", "padded", "every other", "negated"] + ([] if aligned else ["unaligned"])
    )
    flags = {name: draw.random() < 0.5 for name in ("center", "add", "affine", "mixed")}
    check_norm(target.random_trial(seed), draw.randint(1, 9), width, layout=layout, **flags)


@at_full_speed
@pytest.mark.parametrize("center", [True, False])
def test_many_rows(target, center):
    check_norm(target.trial(torch.bfloat16), 65537, 8, center=center, add=True)
    check_norm(target.trial(torch.bfloat16), 600, 4096, center=center, add=True)


@on_gpu
def test_over_2_to_the_31_elements(target):
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16, device=target.device)
    x[-1, 0] = 1
    assert_values(fastlm.rms_norm(x, eps=1e-12)[-1], [64] + [0] * 4095)


@not_cuda
def test_a_row_shorter_than_a_vector(target):
    x = target.trial().tensor([1, 2, 3])
    assert_values(fastlm.layer_norm(x), [-1.2247, 0, 1.2247], 1e-4)


def test_a_large_mean_does_not_cancel_the_variance(target):
    x = target.trial().tensor([0, 1, 2, 3]) + 40000
    assert_values(fastlm.layer_norm(x), [-1.3416, -0.4472, 0.4472, 1.3416], 1e-4)


def test_squares_do_not_overflow_float16(target):
    assert_values(fastlm.rms_norm(target.trial(torch.float16).tensor([60000] * 8)), 1)


def test_nan_stays_in_its_row(target, dtype):
    x = target.trial(dtype).tensor([[2] * 8, [2] * 7 + [math.nan], [2] * 8])
    assert_values(fastlm.rms_norm(x), [[1], [math.nan], [1]], 1e-6)


def test_the_rounded_sum_is_what_is_normalised(target):
    trial = target.trial(torch.bfloat16)
    normed, total = fastlm.add_layer_norm(trial.tensor([0, 0.25] * 4), trial.tensor([256] * 8))
    assert_values(total, 256)
    assert_values(normed, 0)


def test_expanded_rows(target, dtype):
    row = target.trial(dtype).normal(1, 64)
    assert torch.equal(fastlm.rms_norm(row.expand(3, 64)), fastlm.rms_norm(row.repeat(3, 1)))


@not_cuda
def test_parameter_gradients_are_summed_in_float32(target):
    trial = target.trial(torch.bfloat16)
    bias = trial.normal(8).requires_grad_()
    fastlm.layer_norm(trial.normal(4096, 8), None, bias).sum().backward()
    assert_values(bias.grad, 4096)


@not_cuda
def test_a_shared_gradient_is_left_intact(target):
    trial = target.trial()
    a, b = (trial.normal(3, 64).requires_grad_() for _ in range(2))
    grad = trial.normal(3, 64)
    (fastlm.rms_norm(a) + b).backward(grad.clone())
    assert torch.equal(b.grad, grad)


@not_cuda
def test_only_the_sum_is_used(target):
    x, residual = (target.trial().normal(3, 64).requires_grad_() for _ in range(2))
    fastlm.add_rms_norm(x, residual)[1].sum().backward()
    assert_values(torch.stack([x.grad, residual.grad]), 1)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(target, shape):
    x = target.trial().normal(*shape).requires_grad_()
    weight = target.trial().normal(shape[1]).requires_grad_()
    normed, total = fastlm.add_layer_norm(x, x, weight)
    normed.sum().backward()
    assert normed.shape == total.shape == x.grad.shape == shape
    assert_values(weight.grad, 0)


@only("cpu")
def test_a_row_does_not_depend_on_the_others(target, dtype):
    x = target.trial(dtype).normal(300, 777)
    assert torch.equal(fastlm.layer_norm(x)[123], fastlm.layer_norm(x[123]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list; expected a tensor"),
        ({"x": torch.ones(2, 4, dtype=torch.int64)}, TypeError, "x has dtype torch.int64"),
        ({"x": torch.tensor(1.0)}, ValueError, "at least one dimension"),
        ({"weight": torch.ones(5)}, ValueError, r"weight has shape \[5\]; expected \[4\]"),
        ({"weight": torch.ones(4, device="meta")}, ValueError, "weight is on meta; expected cpu"),
        ({"bias": torch.ones(4).double()}, TypeError, "bias has dtype torch.float64"),
        ({"residual": torch.ones(4)}, ValueError, r"residual has shape \[4\]; expected \[2, 4\]"),
        ({"residual": None}, TypeError, "residual is a NoneType"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
        ({"eps": math.nan}, ValueError, "eps is nan"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        fastlm.add_layer_norm(**{"x": torch.ones(2, 4), "residual": torch.ones(2, 4), **changes})
