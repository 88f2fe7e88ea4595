"""Every operation, as a function of the tensor that the `x` fixture gives."""

import pytest
import torch

import fastlm


def _attention(x):
    q = x.view(1, 2, 2, 8)
    return fastlm.attention(q, q, q, causal=True, bias=q[..., :2], sinks=x[0, :2])


def _varlen_attention(x):
    q = x.view(4, 1, 8)
    starts = torch.tensor([0, 1, 4], device=x.device)
    return fastlm.varlen_attention(q, q, q, starts, starts, max_seqlen_q=3, max_seqlen_k=3)


def _rotary(x):
    angles = torch.arange(16.0, device=x.device).view(4, 4)
    return fastlm.rotary(x.view(1, 1, 4, 8), angles.cos(), angles.sin())


def _paged_attention(x):
    cache = x.view(1, 1, 4, 8).clone()
    q = x[:1].view(1, 1, 1, 8)
    return fastlm.paged_attention(q, cache, cache.clone(), None, torch.tensor([3], device=x.device), k=q, v=q)


# Functions of one [4,8] tensor, which each uses for as many arguments as it can.
DIFFERENTIABLE = {
    "attention": _attention,
    "varlen_attention": _varlen_attention,
    "rms_norm": lambda x: fastlm.rms_norm(x, x[0]),
    "add_layer_norm": lambda x: torch.cat(fastlm.add_layer_norm(x, x.flip(0), x[0], x[1])),
    "softmax": lambda x: fastlm.softmax(x, temperature=x[:, 0].exp() + 1),
    "log_softmax": lambda x: fastlm.log_softmax(x, temperature=0.7),
    "softmax_of_columns": lambda x: fastlm.softmax(x, 0, temperature=0.7),
    "cross_entropy": lambda x: fastlm.cross_entropy(x, torch.arange(4, device=x.device)),
    "linear_cross_entropy": lambda x: fastlm.linear_cross_entropy(x, x / 8, torch.arange(4, device=x.device)),
    "rotary": _rotary,
    "gated_activation": lambda x: fastlm.gated_activation(x, x),
    "linear": lambda x: fastlm.linear(x, x, x[0, :4]),
}
OPERATIONS = DIFFERENTIABLE | {
    "paged_attention": _paged_attention,
    "sampling_probs": lambda x: fastlm.sampling_probs(x, top_k=5, top_p=0.9),
    "sample": lambda x: fastlm.sample(x, top_p=0.9, seed=1, offset=2),
}
differentiable = pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
every_operation = pytest.mark.parametrize("function", OPERATIONS.values(), ids=OPERATIONS)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False, check_device=False)
