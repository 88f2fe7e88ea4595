import math
import random

import pytest
import torch

import fastlm
from fastlm.ops.gated_activation import activate
from fastlm.options import ACTIVATIONS
from fastlm.validation.rows import check_gated_activation
from tests.support import assert_values, cases, not_cuda, only, seeds


@cases("gated_activation")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("gated_activation")


@not_cuda
@seeds(12, on_triton=3)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    check_gated_activation(
        target.random_trial(seed),
        *(draw.randint(1, 9), draw.randint(1, 3000)),
        activation=draw.choice(ACTIVATIONS),
        layout=draw.choice(["contiguous", "padded", "unaligned", "every other"]),
    )


@only("cpu", "triton-gpu")
def test_many_rows(target):
    check_gated_activation(target.trial(torch.bfloat16), 65537, 3, activation="silu")


@not_cuda
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_extreme_gates(target, activation):
    gate = target.trial().tensor([-1e4, -200, 0, 200, 1e4, math.nan])
    out = fastlm.gated_activation(gate, torch.ones_like(gate), activation)
    assert_values(out, [0, 0, 0, 200, 1e4, math.nan], 2e-3)


def test_empty(target):
    gate = target.trial().normal(0, 4)
    assert fastlm.gated_activation(gate, gate).shape == (0, 4)


def test_bad_input():
    gate = torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"up has shape \[4\]; expected \[2, 4\]"):
        fastlm.gated_activation(gate, gate[0])
    with pytest.raises(TypeError, match=r"up has dtype torch\.float16"):
        fastlm.gated_activation(gate, gate.half())
    with pytest.raises(ValueError, match="activation is 'swish'; expected one of identity, silu"):
        fastlm.gated_activation(gate, gate, "swish")


@only("cpu")
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("width", [3, 5])
def test_an_activation_alone_is_a_gate_on_ones(target, dtype, name, width):
    x = target.trial(dtype).normal(2000, 5)[:, :width].requires_grad_()
    alone, gated = activate(x, ACTIVATIONS.index(name)), fastlm.gated_activation(x, torch.ones_like(x), name)
    assert torch.equal(alone, gated)
    assert torch.equal(*(torch.autograd.grad(out, x, x)[0] for out in (alone, gated)))
    assert target.calls == {"gated_activation": 2, "gated_activation_backward": 2}
