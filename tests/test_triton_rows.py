"""How the Triton kernels cut up rows: every misalignment, loops over tiles, and nothing stored out of bounds.

The tile tables are shrunk, so that rows of a hundred columns take the paths that a vocabulary does.
"""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from fastlm.options import NormOptions, SamplingOptions
from fastlm.reference import cross_entropy as cross_entropy_reference
from fastlm.reference import norm as norm_reference
from fastlm.reference import sampling as sampling_reference
from fastlm.reference import softmax as softmax_reference
from fastlm_kernels import cross_entropy, norm, sampling, softmax
from fastlm_kernels.launch import Tile
from tests.triton_support.guards import guarded

pytestmark = pytest.mark.interpreted

# With an odd stride, nine rows start at every place in a 16-byte vector.
ROWS = 9
SMALL_TILE = Tile(1, 64, 32)

# Shorter than a vector; several rows a tile; several tiles a row; and that with strides that disagree.
layouts = pytest.mark.parametrize(("width", "stride"), [(3, 3), (21, 21), (131, 139), (131, 132)])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for module in (norm, softmax, cross_entropy):
        monkeypatch.setattr(module, "FORWARD_TILES", (SMALL_TILE,))
        monkeypatch.setattr(module, "BACKWARD_TILES", (SMALL_TILE,))
    monkeypatch.setattr(norm, "WIDE_TILE", SMALL_TILE)
    monkeypatch.setattr(norm, "PARTIAL_SUM_TILE", Tile(1, 32, 32))
    monkeypatch.setattr(norm, "FEW_PARTIALS_TILE", Tile(2, 32, 32))
    monkeypatch.setattr(norm, "BACKWARD_THREADS_PER_PROCESSOR", 2 * SMALL_TILE.threads)
    monkeypatch.setattr(sampling, "TILES", (SMALL_TILE,))
    torch.manual_seed(0)


def random_rows(width, stride, dtype=torch.float32):
    """NaN lies between the rows, so that a read out of bounds shows."""
    return torch.full((ROWS, stride), torch.nan, dtype=dtype)[:, :width].normal_()


@layouts
@pytest.mark.parametrize(("dtype", "log"), [(torch.float32, True), (torch.float16, False)])
def test_softmax(width, stride, dtype, log):
    x = random_rows(width, stride, dtype)
    x[0, :-1] = -torch.inf
    grad_out = random_rows(width, stride, dtype)
    temperature = torch.rand(ROWS) + 0.5
    with guarded(ROWS, width, dtype=dtype) as out, guarded(ROWS, width, dtype=dtype) as grad_x:
        softmax.softmax(x, out, temperature, log)
        softmax.softmax_backward(out, grad_out, grad_x, temperature, log)
    assert_close(out, softmax_reference.softmax(x, temperature, log))
    assert_close(grad_x, softmax_reference.softmax_backward(out, grad_out, temperature, log))


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("width", [21, 131])
def test_softmax_of_extreme_rows(width, log):
    x = random_rows(width, width)
    x[0] = -torch.inf
    x[1, 0] = torch.nan
    x[2, width // 2] = torch.nan
    x[3, width // 2] = torch.inf
    x[4] *= 2.0**-133
    x[5] = torch.finfo(torch.float32).min
    with guarded(ROWS, width) as out:
        softmax.softmax(x, out, 2.0**-133, log)
    assert_close(out, softmax_reference.softmax(x.double(), 2.0**-133, log).float(), equal_nan=True)


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_cross_entropy(width, stride, dtype):
    logits = random_rows(width, stride, dtype)
    target = torch.tensor([0, 0, -1, 1, -1, 0, width // 2, -2, 2]) % width
    target[0] = -100
    logits[0] = torch.nan
    grad_loss = torch.randn(ROWS)
    with guarded(ROWS) as loss, guarded(ROWS, 2) as stats, guarded(ROWS, width, dtype=dtype) as grad:
        cross_entropy.cross_entropy(logits, target, loss, stats, -100, 0.1)
        cross_entropy.cross_entropy_backward(logits, target, stats, grad_loss, grad, -100, 0.1)
    assert_close(loss, cross_entropy_reference.cross_entropy(logits, target, -100, 0.1))
    assert_close(grad, cross_entropy_reference.cross_entropy_backward(logits, target, grad_loss, -100, 0.1))
    cross_entropy.cross_entropy_backward(logits, target, stats, grad_loss, logits, -100, 0.1)
    assert torch.equal(logits, grad)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("width", "stride"), [(21, 21), (100, 132)])
def test_norm(width, stride, center):
    x, residual, grad_out, grad_total = (random_rows(width, stride) for _ in range(4))
    x += 40000 if center else 0
    weight, bias = torch.randn(2, width)
    options = NormOptions(weight, bias, 0.0, center)
    with guarded(ROWS, width) as out, guarded(ROWS, width) as total:
        norm.norm(x, residual, out, total, options)
    with guarded(ROWS, width) as grad_input, guarded(width) as grad_weight, guarded(width) as grad_bias:
        norm.norm_backward(total, grad_out, grad_total, grad_input, grad_weight, grad_bias, options)

    assert torch.equal(total, x + residual)
    leaves = [tensor.double().requires_grad_() for tensor in (total, weight, bias)]
    expected = norm_reference.norm(leaves[0], None, NormOptions(*leaves[1:], 0.0, center))
    grads = torch.autograd.grad(expected, leaves, (grad_out.double(), grad_total.double()))
    assert_close(
        (out, grad_input, grad_weight, grad_bias), [tensor.float() for tensor in (expected[0], *grads)]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sampling_cuts_ties_that_span_tiles(dtype):
    logits = random_rows(131, 139, dtype).round_()  # about 50 zeros, of both signs
    options = SamplingOptions(
        temperature=torch.tensor([0, 1, 1, 1, 1, 3, torch.inf, 1e-40, 1]),
        top_k=torch.tensor([5, 1, 70, 130, 131, 80, 100, 131, 1 << 40]),
        top_p=torch.tensor([1, 1, 1, 1, 0.9, 0.95, 0.777, 1, 1e-9]),
        min_p=torch.tensor([0, 0, 0, 0.1, 0, 0, 0, 1, 0]),
        seed=torch.arange(ROWS) - 4,
        offset=(1 << 31) + 5,
    )
    tokens = torch.empty(ROWS, dtype=torch.int64)
    sampling.sample(logits, tokens, options)
    with guarded(ROWS, 131) as probs:
        sampling.sampling_probs(logits, probs, options)
    expected = sampling_reference.sampling_probs(logits, options)
    assert torch.equal(probs > 0, expected > 0)
    assert_close(probs, expected)
    assert torch.equal(tokens, sampling_reference.sample(logits, options))
