"""Calls of the Triton launchers on meta tensors, at the sizes of real models, for the compiler to check."""

import torch

from fastlm.backends import triton as kernels
from fastlm.options import ACTIVATIONS, AttentionOptions, CacheUpdate, NormOptions, SamplingOptions

HALF = torch.bfloat16
# More than the second and third axes of a grid can count.
MANY = 1 << 17


def meta(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def norm(width, dtype=HALF, center=True, residual_dtype=None):
    x = meta(MANY, width, dtype=dtype)
    weight = meta(width, dtype=dtype)
    bias = weight if center else None
    residual = residual_dtype and meta(MANY, width, dtype=residual_dtype)
    total = x if residual is None else residual
    options = NormOptions(weight, bias, 1e-5, center)
    kernels.norm(x, residual, x, residual, options)
    kernels.norm_backward(total, x, residual, total, weight, bias, options)


def softmax(width, dtype=HALF, log=False, per_row=False):
    x = meta(MANY, width, dtype=dtype)
    temperature = meta(MANY, dtype=torch.float32) if per_row else 0.8
    kernels.softmax(x, x, temperature, log)
    kernels.softmax_backward(x, x, x, temperature, log)


def cross_entropy(width, dtype=HALF, smoothing=0.0):
    logits = meta(MANY, width, dtype=dtype)
    target = meta(MANY, dtype=torch.int64)
    loss = meta(MANY, dtype=torch.float32)
    stats = meta(MANY, 2, dtype=torch.float32)
    kernels.cross_entropy(logits, target, loss, stats, -100, smoothing)
    kernels.cross_entropy_backward(logits, target, stats, loss, logits, -100, smoothing)


def sample(width, dtype=HALF, per_row=False):
    floats = meta(MANY, dtype=torch.float32)
    integers = meta(MANY, dtype=torch.int64)
    options = SamplingOptions(0.8, 50, 0.9, 0.0, seed=1, offset=1)
    if per_row:
        options = SamplingOptions(floats, integers, floats, floats, integers, integers)
    kernels.sample(meta(MANY, width, dtype=dtype), integers, options)


def sampling_probs(width, dtype=HALF):
    probs = meta(MANY, width, dtype=torch.float32)
    kernels.sampling_probs(meta(MANY, width, dtype=dtype), probs, SamplingOptions(0.8, 50, 0.9, 0.0))


def gated_activation(width, activation="silu"):
    x = meta(MANY, width)
    kernels.gated_activation(x, x, x, ACTIVATIONS.index(activation))
    kernels.gated_activation_backward(x, x, x, x, x, ACTIVATIONS.index(activation))


def rotary(size, interleaved=False):
    x = meta(MANY, 32, 4, size)
    angles = meta(1, 4, size // 2, dtype=torch.float32)
    kernels.rotary(x, angles, angles, x, interleaved, False)


def cache_append(size, paged=True, rotate=True):
    q = meta(MANY, 32, 1, size)
    new = meta(MANY, 8, 1, size)
    cache = meta(MANY, 8, 16, size)
    angles = meta(4096, size // 2, dtype=torch.float32) if rotate else None
    page_table = meta(MANY, 256, dtype=torch.int32) if paged else None
    options = AttentionOptions(1.0, key_lengths=meta(MANY, dtype=torch.int32), page_table=page_table)
    kernels.cache_append(
        q, cache, cache, q if rotate else None, CacheUpdate(new, new, angles, angles), options
    )


def attention(size, dtype=HALF, batch=4, queries=2048, keys=2048, backward=True, **options):
    """32 heads on 8."""
    q = meta(batch, 32, queries, size, dtype=dtype)
    k = meta(batch, 8, keys, size, dtype=dtype)
    lse = meta(batch, 32, queries, dtype=torch.float32)
    checked = AttentionOptions(size**-0.5, **options)
    saved = [] if backward else None
    kernels.attention(q, k, k, q, lse, checked, saved)
    if backward:
        kernels.attention_backward(q, k, k, q, q, None, (q, k, k, checked.bias), lse, checked, saved)


def attention_with_every_option(size):
    scores = (4, 32, 2048, 2048)
    attention(
        size,
        left=256,
        right=0,
        softcap=30.0,
        mask=meta(*scores, dtype=torch.bool),
        key_mask=meta(4, 2048, dtype=torch.bool),
        bias=meta(1, *scores[1:], dtype=torch.float32),
        alibi_slopes=meta(1, 32, dtype=torch.float32),
        sinks=meta(32, dtype=torch.float32),
        dropout_p=0.1,
        dropout_seed=meta(1, dtype=torch.int64),
    )


def packed_attention(size):
    starts = meta(9, dtype=torch.int32)
    attention(size, batch=1, right=0, query_starts=starts, key_starts=starts, max_queries=512, max_keys=512)


def paged_decode(size):
    layout = {"key_lengths": meta(1, dtype=torch.int32), "page_table": meta(1, 512, dtype=torch.int32)}
    attention(size, batch=1, queries=1, keys=16, backward=False, right=0, **layout)
