"""Each operation written out as in a textbook, computing in the dtype that it is given.

In float64 these are the oracle, and at a kernel's dtype they measure plain PyTorch's error. They share no
arithmetic with fastlm.reference, which the tests hold to them like any back end.
"""

import math

import torch
from torch import Tensor

from fastlm.reference.precision import widen


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    y = x - x.mean(-1, keepdim=True) if center else x
    y = y / ((y * y).mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def softmax(x: Tensor, log: bool = False) -> Tensor:
    shifted = x - x.detach().amax(-1, keepdim=True)
    total = shifted.exp().sum(-1, keepdim=True)
    return shifted - total.log() if log else shifted.exp() / total


def activation(x: Tensor, name: str) -> Tensor:
    if name == "silu":
        return x * torch.sigmoid(x)
    if name == "gelu":
        return x * (1 + torch.erf(x / math.sqrt(2))) / 2
    if name == "gelu_tanh":
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (x > 0) if name == "relu" else x


def rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """cos and sin broadcast against [B,H,L,R]."""
    pair = torch.arange(cos.shape[-1], device=x.device)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
    cos = cos.to(x.dtype)
    sin = sin.to(x.dtype)
    out = x.clone()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def cross_entropy(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Each row's loss in float32 or wider; a negative target is ignored."""
    log_probs = softmax(widen(logits), log=True)
    chosen = log_probs.gather(1, target.clamp(min=0).unsqueeze(1)).squeeze(1)
    return -((1 - smoothing) * chosen + smoothing * log_probs.mean(1)) * (target >= 0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, for q [...,H,Lq,D]. `dropout` multiplies the weights."""
    heads, queries, size = q.shape[-3:]
    keys = k.shape[-2]
    kv_head = torch.arange(heads, device=q.device) // (heads // k.shape[-3])
    scores = q @ k[..., kv_head, :, :].mT * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    position = torch.arange(keys - queries, keys, device=q.device).unsqueeze(1)
    key = torch.arange(keys, device=q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (position - key).abs()
    left, right = window or (None, None)
    if causal:
        scores = scores.masked_fill(key > position, -math.inf)
    if left is not None:
        scores = scores.masked_fill(key < position - left, -math.inf)
    if right is not None:
        scores = scores.masked_fill(key > position + right, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)

    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks
    scores = torch.cat([scores, sink.view(heads, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    largest = scores.detach().amax(-1, keepdim=True)
    empty = largest == -math.inf
    masses = (scores - largest.masked_fill(empty, 0)).exp()
    total = masses.sum(-1, keepdim=True).masked_fill(empty, 1)
    weights = masses[..., :keys] / total
    if dropout is not None:
        weights = weights * dropout.to(weights.dtype)
    return weights.to(q.dtype) @ v[..., kv_head, :, :], widen(largest + total.log()).squeeze(-1)
