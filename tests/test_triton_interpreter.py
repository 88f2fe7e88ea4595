"""The repaired interpreter computes what a GPU does, and shows the faults that it is there to show."""

import pytest
import torch
from torch.testing import assert_close

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fastlm_kernels.maths import tanh  # noqa: E402
from tests.triton_support.guards import guarded  # noqa: E402

pytestmark = pytest.mark.interpreted


@triton.jit
def elementwise_kernel(x, y, out, OPERATION: tl.constexpr):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    left = tl.load(x + index)
    right = tl.load(y + index)
    if OPERATION == "arithmetic":
        result = -left * right + 1.5
    elif OPERATION == "comparison":
        result = tl.where(left < right, left, right)
    elif OPERATION == "maximum":
        result = tl.maximum(left, right)
    elif OPERATION == "dot":
        result = tl.dot(left, right)
    elif OPERATION == "tanh":
        result = tanh(left)
    else:
        result = left
    tl.store(out + index, result)


def interpret(operation, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    elementwise_kernel[(1,)](x, x if y is None else y, out, operation)
    return out


def random_pair(dtype):
    return torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)


def test_bfloat16_arithmetic_is_torchs():
    x, y = random_pair(torch.bfloat16)
    assert torch.equal(interpret("arithmetic", x, y), -x * y + 1.5)
    assert torch.equal(interpret("comparison", x, y), torch.minimum(x, y))
    assert_close(interpret("dot", x, y, torch.float32), x.float() @ y.float())


@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.int32])
def test_bfloat16_rounds_to_nearest_even(source):
    # From 256 to 512 every odd number is a tie, and 511 carries into the exponent.
    x = torch.arange(256, 512).to(source)
    assert torch.equal(interpret("copy", x, dtype=torch.bfloat16), x.bfloat16())


def test_maximum_passes_over_nan():
    x, _ = random_pair(torch.float32)
    assert torch.equal(interpret("maximum", x, torch.full_like(x, torch.nan)), x)


def test_tanh_is_accurate_at_every_magnitude():
    magnitudes = torch.cat(
        [torch.logspace(-30, 30, 62), torch.linspace(0, 3, 64), torch.tensor([torch.inf, torch.nan])]
    )
    x = torch.cat([magnitudes, -magnitudes])
    assert_close(interpret("tanh", x).double(), x.double().tanh(), rtol=4e-7, atol=0, equal_nan=True)


@triton.jit
def square_kernel(number, out):
    tl.store(out, number * number)


def test_a_float_argument_is_float32():
    out = torch.ones(1, dtype=torch.float64)
    square_kernel[(1,)](1e-30, out)
    assert out.item() == 0


@triton.jit
def share_kernel(x, out, width, FAULT: tl.constexpr):
    """x / sum(x), with one of the faults that kernels are prone to."""
    column = tl.arange(0, 64)
    inside = column < width
    values = tl.load(x + column, mask=inside, other=None if FAULT == "load without other" else 0.0)
    total = tl.sum(values.to(tl.float32))
    if FAULT == "total in bfloat16":
        total = total.to(tl.bfloat16)
    tl.store(
        out + column, values.to(tl.float32) / total, mask=None if FAULT == "store without mask" else inside
    )


def check_shares(fault):
    x = torch.arange(1, 51).bfloat16()
    with guarded(50) as out:
        share_kernel[(1,)](x, out, 50, fault)
    assert_close(out, x.float() / 1275)


def test_a_sound_kernel_passes():
    check_shares("none")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("load without other", "nan"),
        ("total in bfloat16", "not close"),
        ("store without mask", "after the output"),
    ],
)
def test_a_planted_fault_is_caught(fault, report):
    with pytest.raises(AssertionError, match=report):
        check_shares(fault)
