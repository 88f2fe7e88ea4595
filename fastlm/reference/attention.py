"""Attention in its three layouts, and the cache append. fastlm/options.py says what each option means."""

import math

import torch
from torch import Tensor

from fastlm.options import AttentionOptions, CacheUpdate
from fastlm.reference.philox import philox
from fastlm.reference.precision import widen, without_autocast
from fastlm.reference.rotary import rotary


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, return_lse: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The output [B,H,Lq,Dv] and, if asked for, the log-sum-exp [B,H,Lq]."""
    with without_autocast(q):
        if options.query_starts is not None and options.key_starts is not None:
            return _packed(q, k, v, options.query_starts, options.key_starts, options, return_lse)
        if options.key_lengths is not None:
            return _cached(q, k, v, options.key_lengths, options, return_lse)
        return _padded(q, k, v, q.shape[2], k.shape[2], options, return_lse)


def _padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_counts: Tensor | int,
    key_counts: Tensor | int,
    options: AttentionOptions,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Sequences that fill the first `query_counts` and `key_counts` rows, each [B,1,1,1] or one int."""
    dtype = q.dtype
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    query_index = torch.arange(queries, device=q.device).view(1, 1, queries, 1)
    key_index = torch.arange(keys, device=q.device).view(1, 1, 1, keys)
    distance = query_index + (key_counts - query_counts) - key_index
    visible = (query_index < query_counts) & (key_index < key_counts) & _visible(distance, options)

    # 0 * NaN is NaN, so what takes no part has to be zero before the products, backward as well as forward.
    sees_a_key = visible.any(3, keepdim=True)
    is_seen = visible.any(2).unsqueeze(3)
    group = heads // k.shape[1]
    q = torch.where(sees_a_key, widen(q), 0)
    k = torch.where(is_seen, widen(k).repeat_interleave(group, 1), 0)
    v = torch.where(is_seen, widen(v).repeat_interleave(group, 1), 0)

    scores = (q @ k.mT) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if options.bias is not None:
        scores = scores + options.bias
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[:, :, None, None] * distance.abs()

    # A row without any score gets zeros for scores, which keeps its softmax finite; its result is dropped.
    has_score = sees_a_key
    if options.sinks is not None:
        sinks = options.sinks.view(1, heads, 1, 1)
        has_score = has_score | (sinks != -math.inf)
    filler = torch.where(has_score, -math.inf, 0.0).to(scores.dtype)
    scores = torch.where(visible, scores, filler)
    if options.sinks is not None:
        scores = torch.cat([scores, sinks.expand(batch, heads, queries, 1)], 3)

    weights = torch.softmax(scores, 3)[..., :keys]
    if options.dropout_p:
        weights = weights * dropout_keeps(weights.shape, options) / (1 - options.dropout_p)
    out = torch.where(sees_a_key, weights @ v, 0).to(dtype)
    if not return_lse:
        return out, None
    return out, torch.where(has_score.squeeze(3), _log_sum_exp(scores), -math.inf)


def _visible(distance: Tensor, options: AttentionOptions) -> Tensor:
    visible = (distance <= options.left) & (-distance <= options.right)
    if options.mask is not None:
        visible = visible & options.mask
    if options.key_mask is not None:
        visible = visible & options.key_mask[:, None, None, :]
    if options.bias is not None:
        visible = visible & (options.bias != -math.inf)
    return visible


def _log_sum_exp(scores: Tensor) -> Tensor:
    """torch.logsumexp's gradient, exp(score - result), is wrong once a huge bias rounds the result."""
    if scores.shape[3] == 0:
        return scores.sum(3) - math.inf
    largest = scores.detach().amax(3)
    return largest + (scores - largest.unsqueeze(3)).exp().sum(3).log()


def dropout_keeps(shape: tuple[int, ...], options: AttentionOptions) -> Tensor:
    """Which of the weights [sequences,H,Lq,Lk] survive dropout."""
    sequences, heads, queries, keys = shape
    seed = options.dropout_seed
    assert seed is not None
    counter = (
        torch.arange((keys + 3) // 4, device=seed.device),
        torch.arange(queries, device=seed.device).unsqueeze(1),
        torch.arange(sequences * heads, device=seed.device).view(sequences, heads, 1, 1),
        torch.zeros_like(seed),
    )
    threshold = int(options.dropout_p * 2**32)
    return torch.stack([word >= threshold for word in philox(seed, counter)], 4).flatten(3)[..., :keys]


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    options: AttentionOptions,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    if q.shape[2] == 0 or k.shape[2] == 0:
        return _padded(q, k, v, q.shape[2], k.shape[2], options._replace(alibi_slopes=None), return_lse)
    out, lse = _padded(
        _unpack(q, query_starts, options.max_queries),
        _unpack(k, key_starts, options.max_keys),
        _unpack(v, key_starts, options.max_keys),
        query_starts.diff().view(-1, 1, 1, 1),
        key_starts.diff().view(-1, 1, 1, 1),
        options,
        return_lse,
    )
    token = torch.arange(q.shape[2], device=q.device)
    sequence = (token.unsqueeze(1) >= query_starts[1:-1]).sum(1)
    row = (token - query_starts[sequence]).clamp(0, out.shape[2] - 1)
    owned = (token < query_starts[-1]).unsqueeze(1)
    out = torch.where(owned.unsqueeze(2), out[sequence, :, row], 0).transpose(0, 1).unsqueeze(0)
    if lse is not None:
        lse = torch.where(owned, lse[sequence, :, row], -math.inf).T.unsqueeze(0).contiguous()
    return out, lse


def _unpack(packed: Tensor, starts: Tensor, longest: int) -> Tensor:
    """[1,H,tokens,D] as [sequences,H,longest,D]. Whatever follows a sequence pads it."""
    token = starts[:-1, None] + torch.arange(max(longest, 1), device=packed.device)
    return packed[0][:, token.clamp(0, packed.shape[2] - 1)].transpose(0, 1)


def _cached(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, options: AttentionOptions, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    broken = (lengths < 0) | (lengths > capacity(k, options.page_table))
    if options.page_table is not None:
        broken = broken | stray_pages(k, lengths, options.page_table).any(1)
        pages = options.page_table.clamp(0, k.shape[0] - 1) if k.shape[0] else options.page_table[:, :0]
        k = k[pages].transpose(1, 2).flatten(2, 3)
        v = v[pages].transpose(1, 2).flatten(2, 3)
    out, lse = _padded(q, k, v, q.shape[2], lengths[:, None, None, None], options, return_lse)
    out = out.masked_fill(broken[:, None, None, None], math.nan)
    return out, None if lse is None else lse.masked_fill(broken[:, None, None], math.nan)


def capacity(cache: Tensor, page_table: Tensor | None) -> int:
    """The most keys that one cached sequence can have."""
    return cache.shape[2] * (1 if page_table is None else page_table.shape[1])


def stray_pages(cache: Tensor, lengths: Tensor, page_table: Tensor) -> Tensor:
    """The entries of the page table that are in use but name no page of the cache."""
    first_position = torch.arange(page_table.shape[1], device=cache.device) * cache.shape[2]
    return (first_position < lengths.unsqueeze(1)) & ((page_table < 0) | (page_table >= cache.shape[0]))


def cache_append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, update: CacheUpdate, options: AttentionOptions
) -> Tensor:
    """Stores `update` in the caches and returns q, rotated if the update has angles."""
    assert options.key_lengths is not None
    batch, _, queries, _ = q.shape
    position = options.key_lengths.unsqueeze(1) + torch.arange(-queries, 0, device=q.device)
    k = update.k
    if update.cos is not None and update.sin is not None:
        row = position.clamp(0, update.cos.shape[0] - 1)
        cos = update.cos[row].masked_fill((position > row).unsqueeze(2), math.nan)
        sin = update.sin[row]
        q = rotary(q, cos, sin).masked_fill((position < 0)[:, None, :, None], 0)
        k = rotary(k, cos, sin)

    pages, _, page_size, _ = k_cache.shape
    slots = capacity(k_cache, options.page_table)
    if position.numel() == 0 or pages * slots == 0:
        return q
    inside = position.clamp(0, slots - 1)
    if options.page_table is None:
        page = torch.arange(batch, device=q.device).unsqueeze(1).expand(batch, queries)
    else:
        page = options.page_table.gather(1, inside // page_size)
    has_slot = ((position == inside) & (page >= 0) & (page < pages)).flatten()

    # Leaving tokens out would make shapes depend on values. Instead a token without a slot repeats the store
    # of one that has a slot, and if none has, all store what the cache already holds.
    source = torch.where(has_slot, torch.arange(batch * queries, device=q.device), has_slot.int().argmax())
    page = page.flatten()[source].clamp(0, pages - 1)
    slot = inside.flatten()[source] % page_size
    for cache, new in ((k_cache, k), (v_cache, update.v)):
        tokens = new.transpose(1, 2).flatten(0, 1)[source]
        cache[page, :, slot] = torch.where(has_slot.any(), tokens, cache[page, :, slot])
    return q
