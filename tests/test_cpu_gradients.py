"""The CPU's backward kernels at sizes that take several tasks, blocks and threads."""

import itertools
import subprocess
import sys

import pytest
import torch

import fastlm
from fastlm.validation import formulas
from fastlm.validation.attention import check_dense, check_packed
from tests.support import only


@pytest.fixture(params=[1, 3], ids=["1-thread", "3-threads"])
def threads(request):
    """Three threads have to share a key head, and one takes it whole."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


LONG = {
    "causal": {"causal": True, "padding": True, "value_size": 72},
    "window": {"window": (150, 40), "lse": True, "dropout_p": 0.2, "softcap": 4.0, "sinks": True},
    "mask for each head": {"mask": (1, 2, 530, 600), "alibi": True},
}


@only("cpu")
@pytest.mark.parametrize("name", LONG)
def test_long_attention(target, dtype, threads, name):
    torch.manual_seed(0)  # for dropout
    check_dense(target.trial(dtype), 1, (2, 1), (530, 600), 24, **LONG[name])
    assert target.ran_both_passes("attention")


@only("cpu")
def test_long_packed_attention(target, threads):
    check_packed(target.trial(), (2, 1), [(300, 300), (0, 9), (5, 700), (600, 280)], 16, causal=True)
    assert target.ran_both_passes("attention")


@only("cpu")
@pytest.mark.parametrize("shape", list(itertools.product((1, 2), (1, 2), (1, 270), (1, 290))), ids=str)
def test_every_way_that_a_bias_broadcasts(target, shape):
    check_dense(target.trial(), 2, (2, 1), (270, 290), 8, bias=shape, lse=True, window=(200, 30), softcap=4.0)
    assert target.ran_both_passes("attention")


@only("cpu")
def test_rows_that_skip_the_keys_which_their_neighbours_see(target, dtype):
    trial = target.trial(dtype)
    mask = (trial.uniform(1, 1, 9, 9) < 0.4).repeat_interleave(32, 2).repeat_interleave(32, 3)
    trial.compare(
        lambda **tensors: fastlm.attention(**tensors, mask=mask),
        lambda **tensors: formulas.attention(**tensors, mask=mask)[:1],
        {name: trial.normal(1, 1, 288, 16) for name in "qkv"},
    )


@only("cpu")
def test_nan_in_a_row_that_sees_no_key_reaches_no_gradient(target, dtype):
    q, k, v, grad = target.trial(dtype).normal(4, 1, 1, 40, 16)
    mask = (torch.arange(40) != 7).view(1, 1, 40, 1)

    def gradients():
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        return torch.autograd.grad(fastlm.attention(*leaves, mask=mask, softcap=3.0), leaves, grad)

    expected = gradients()
    q[:, :, 7] = grad[:, :, 7] = torch.nan
    assert all(map(torch.equal, gradients(), expected))


@only("cpu")
@pytest.mark.parametrize("window", [(None, 0), (300, 0)], ids=["causal", "window"])
def test_attention_gradients_do_not_depend_on_the_threads(target, window):
    trial = target.trial()
    leaves = [trial.normal(1, heads, 1100, 16).requires_grad_() for heads in (2, 1, 1)]
    before = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(torch.autograd.grad(fastlm.attention(*leaves, window=window), leaves, leaves[0]))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, result, results[0])) for result in results[1:])


@only("cpu")
@pytest.mark.parametrize("center", [False, True])
def test_a_norm_adds_up_its_threads(target, dtype, threads, center):
    trial = target.trial(dtype)
    inputs = {"x": trial.normal(700, 130), "weight": trial.normal(130)}
    norm = fastlm.layer_norm if center else fastlm.rms_norm
    trial.compare(
        lambda x, weight: norm(x, weight, eps=1e-5),
        lambda x, weight: formulas.norm(x, weight, None, 1e-5, center),
        inputs,
    )


MEMORY = """
import re, torch, fastlm
def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
def train(length):
    q, k, v, grad = (torch.randn(1, 2, length, 64, dtype=torch.bfloat16).requires_grad_() for _ in 'qkvg')
    torch.autograd.grad(fastlm.attention(q, k, v, window=(4096, 0)), (q, k, v), grad)
    return 8 * q.nbytes
train(64)
before = status("VmRSS")
needed = train(32768)
print((status("VmHWM") - before) / needed)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_attention_with_backward_needs_memory_linear_in_the_length():
    """Against that of its inputs, its output and their gradients."""
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", MEMORY])) < 3
