import random

import pytest
import torch

import fastlm
from fastlm.ops.linear import PackedWeight, embedding, fused_linear, pack
from fastlm.options import ACTIVATIONS
from fastlm.validation.rows import check_linear
from tests.support import cases, only, seeds


@cases("linear")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert _fused(target)


def _fused(target):
    return target.ran("linear") if target.backend == "cuda" else target.ran("pack_weight", "packed_linear")


@only("cpu", "cuda")
@seeds(24, on_triton=0)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    on_cuda = target.backend == "cuda"
    check_linear(
        target.random_trial(seed),
        draw.randint(1, 16 if on_cuda else 70),
        64 * draw.randint(1, 12) if on_cuda else draw.randint(2, 700),
        draw.randint(8, 150),
        norm=draw.choice([None, "rms", "layer"]),
        activation=draw.choice(ACTIVATIONS),
        **{name: draw.random() < 0.5 for name in ("bias", "gated", "residual", "mixed")},
    )
    assert _fused(target)


@only("cuda-gpu")
@pytest.mark.parametrize("rows", [1, 8, 16])
def test_the_layers_of_a_real_model(target, rows):
    trial = target.trial(torch.bfloat16)
    check_linear(trial, rows, 2048, 8192, norm="rms", activation="silu", gated=True)
    check_linear(trial, rows, 8192, 2048, residual=True)
    check_linear(trial, rows, 2048, 50257, norm="rms")
    assert target.calls["linear"] == 3


@only("triton")
def test_without_a_kernel_the_parts_run(target):
    check_linear(
        target.trial(),
        5,
        64,
        24,
        bias=True,
        norm="rms",
        activation="silu",
        gated=True,
        residual=True,
        packed=False,
    )
    assert target.ran("norm", "norm_backward", "gated_activation", "gated_activation_backward")


@only("reference", "cpu", "cuda")
def test_leading_dimensions(target):
    trial = target.trial()
    weight = trial.normal(5, 64)
    for shape in ((64,), (2, 3, 64), (0, 64)):
        x = trial.normal(*shape)
        torch.testing.assert_close(fused_linear(x, pack(weight)), x @ weight.T, atol=2e-5, rtol=0)


@only("cpu")
def test_a_packed_weight_serves_float32_rows_and_the_embedding(target, dtype):
    weight = target.trial(dtype).normal(37, 50)
    packed = pack(weight.T.contiguous().T)
    x = target.trial().normal(3, 50)
    ids = torch.tensor([[36, 0], [5, 5]], dtype=torch.int32)
    torch.testing.assert_close(fused_linear(x, packed), x @ weight.float().T, atol=2e-5, rtol=0)
    assert torch.equal(embedding(ids, packed), weight[ids])
    assert target.ran("pack_weight", "packed_linear", "packed_rows")


def test_what_a_packed_weight_refuses():
    x = torch.ones(2, 8)
    packed = pack(torch.ones(4, 8))
    assert isinstance(packed, PackedWeight)
    with pytest.raises(ValueError, match="gated is True"):
        fused_linear(x, packed, gated=True)
    with pytest.raises(TypeError, match=r"x has dtype torch\.float16"):
        fused_linear(x.half(), packed)
    with fastlm.backend("reference"), pytest.raises(RuntimeError, match="not in use"):
        fused_linear(x, packed)
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        fused_linear(x.requires_grad_(), packed)


@pytest.mark.parametrize("prepare", [pack, torch.clone])
@pytest.mark.parametrize("bad", [-1, 4])
def test_an_id_out_of_range(prepare, bad):
    with pytest.raises(ValueError, match=rf"ids holds {bad}; expected a token id in \[0, 3\]"):
        embedding(torch.tensor([0, bad]), prepare(torch.ones(4, 8)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(8, 3)}, ValueError, r"weight has shape \[8, 3\]; expected \[out, 8\]"),
        ({"weight": torch.ones(3, 8).half()}, TypeError, "weight has dtype torch.float16"),
        ({"gated": True}, ValueError, r"expected \[2 \* out, 8\]"),
        ({"bias": torch.ones(8)}, ValueError, "bias has shape"),
        ({"residual": torch.ones(3)}, ValueError, "residual has shape"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        fused_linear(**{"x": torch.ones(2, 8), "weight": torch.ones(3, 8), **changes})
