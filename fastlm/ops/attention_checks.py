"""Checks the arguments of the three attention operations and turns them into options."""

import itertools

import torch
from torch import Tensor

from fastlm.ops import checks, dispatch
from fastlm.ops.layout import contiguous
from fastlm.ops.sampling import random_seeds
from fastlm.options import OPEN, AttentionOptions, CacheUpdate
from fastlm.reference.attention import capacity, stray_pages
from fastlm.reference.precision import accumulator

Window = tuple[int | None, int | None]

_DROPOUT = checks.Range("a number in [0, 1)", lambda value: (value >= 0) & (value < 1))


def check_heads(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str], layout: str) -> None:
    """q, k and v in a layout such as "B,H,L,D": heads come second and the head size last."""
    checks.check_kind("q", q, checks.FLOATING)
    dtypes = (q.dtype,)
    device = q.device
    checks.check_kind(names[0], k, dtypes, device)
    checks.check_kind(names[1], v, dtypes, device)
    q_shape = q.shape
    k_shape = k.shape
    if len(q_shape) != layout.count(",") + 1 or not q_shape[-1]:
        raise checks.shape_error("q", q, f"[{layout}] with D >= 1")
    if (
        len(k_shape) != len(q_shape)
        or k_shape[-1] != q_shape[-1]
        or not k_shape[1]
        or q_shape[1] % k_shape[1]
    ):
        expected = f"[{layout}] with D = {q_shape[-1]} and a number of heads that divides {q_shape[1]}"
        raise checks.shape_error(names[0], k, expected)
    if v.shape != k_shape and v.shape[:-1] != k_shape[:-1]:
        raise checks.shape_error(names[1], v, f"that of {names[0]}, {list(k_shape)}, but for the last size")


def score_fields(
    q: Tensor, causal: bool, window: Window | None, scale: float | None, softcap: float | None
) -> tuple[float, int, int, float]:
    """The first four fields of AttentionOptions."""
    left = right = OPEN
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window is {window!r}; expected (left, right), each a number of keys or None")
        if window[0] is not None:
            left = min(checks.integer("window's left side", window[0], 0), OPEN)
        if window[1] is not None:
            right = min(checks.integer("window's right side", window[1], 0), OPEN)
    return (
        q.shape[-1] ** -0.5 if scale is None else checks.number("scale", scale, checks.FINITE),
        left,
        0 if causal else right,
        0.0 if softcap is None else checks.number("softcap", softcap, checks.POSITIVE),
    )


def head_fields(
    q: Tensor, sequences: int, alibi_slopes: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The fields `alibi_slopes` and `sinks`."""
    if alibi_slopes is not None:
        heads = q.shape[1]
        checks.check_kind("alibi_slopes", alibi_slopes, checks.FLOATING, q.device)
        if alibi_slopes.shape not in ((heads,), (1, heads), (sequences, heads)):
            raise checks.shape_error("alibi_slopes", alibi_slopes, f"[{heads}] or [{sequences}, {heads}]")
        alibi_slopes = contiguous(torch.atleast_2d(alibi_slopes.to(accumulator(q))))
    if sinks is not None:
        checks.check_tensor("sinks", sinks, (q.shape[1],), checks.FLOATING, q.device)
        sinks = contiguous(sinks.to(accumulator(q)))
    return alibi_slopes, sinks


def dropout_fields(q: Tensor, dropout_p: float) -> tuple[float, Tensor | None]:
    if type(dropout_p) is not float or dropout_p:
        dropout_p = checks.number("dropout_p", dropout_p, _DROPOUT)
    return dropout_p, random_seeds(1, q.device) if dropout_p else None


def mask_fields(
    q: Tensor, k: Tensor, mask: Tensor | None, key_mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    if mask is not None:
        _check_scores("mask", mask, (torch.bool,), q, k)
    if key_mask is not None:
        checks.check_tensor("key_mask", key_mask, (q.shape[0], k.shape[2]), (torch.bool,), q.device)
        key_mask = key_mask.contiguous()
    if bias is not None:
        _check_scores("bias", bias, checks.companion_dtypes(q.dtype), q, k)
        bias = (bias if bias.dtype == q.dtype else bias.float()).resolve_neg()
    return mask, key_mask, bias


def _check_scores(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], q: Tensor, k: Tensor) -> None:
    checks.check_kind(name, tensor, dtypes, q.device)
    scores = [*q.shape[:3], k.shape[2]]
    if tensor.ndim != 4 or any(
        size not in (1, full) for size, full in zip(tensor.shape, scores, strict=True)
    ):
        hint = " (padding [B,Lk] goes in key_mask)" if tensor.ndim == 2 else ""
        raise checks.shape_error(name, tensor, f"4 dimensions that broadcast to {scores}{hint}")


def packed_starts(side: str, starts: Tensor, longest: int | None, packed: Tensor) -> tuple[Tensor, int]:
    """cu_seqlens_<side> as int32, and the length of the longest sequence or a bound on it."""
    name = f"cu_seqlens_{side}"
    tokens = packed.shape[0]
    checks.check_kind(name, starts, checks.INTEGER, packed.device)
    if starts.ndim != 1 or starts.shape[0] < (2 if tokens else 1):
        raise checks.shape_error(name, starts, "[sequences + 1]")
    if longest is not None:
        longest = checks.integer(f"max_seqlen_{side}", longest, 0)
    if dispatch.can_read(starts) or (longest is None and not starts.is_meta):
        listed = starts.tolist()
        lengths = [end - start for start, end in itertools.pairwise(listed)] or [0]
        if listed[0] != 0 or listed[-1] != tokens or min(lengths) < 0:
            raise ValueError(
                f"{name} is {starts}; expected it to rise from 0 to the {tokens} tokens of {side}"
            )
        if longest is not None and longest < max(lengths):
            raise ValueError(f"max_seqlen_{side} is {longest}; expected at least {max(lengths)}")
        longest = max(lengths)
    return _int32(starts), tokens if longest is None else min(longest, tokens)


def cache_fields(
    q: Tensor, k_cache: Tensor, page_table: Tensor | None, lengths: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The fields `key_lengths` and `page_table`."""
    batch = q.shape[0]
    device = q.device
    checks.check_tensor("lengths", lengths, (batch,), checks.INTEGER, device)
    if page_table is None:
        if k_cache.shape[0] != batch:
            raise checks.shape_error("k_cache", k_cache, f"[{batch},Hkv,capacity,D] when page_table is None")
        return _int32(lengths), None
    checks.check_kind("page_table", page_table, checks.INTEGER, device)
    if page_table.ndim != 2 or page_table.shape[0] != batch:
        raise checks.shape_error("page_table", page_table, f"[{batch}, pages a sequence]")
    return _int32(lengths), _int32(page_table)


def _int32(tensor: Tensor) -> Tensor:
    if tensor.dtype is not torch.int32:
        # Clamped, so that a value out of range cannot wrap into range.
        tensor = tensor.clamp(-1, 2**31 - 1).int()
    return contiguous(tensor)


def check_cache_values(k_cache: Tensor, options: AttentionOptions, update: CacheUpdate | None) -> None:
    lengths = options.key_lengths
    if lengths is None or not dispatch.can_read(lengths):
        return
    slots = capacity(k_cache, options.page_table)
    fits = checks.Range(f"a length in [0, {slots}]", lambda length: (length >= 0) & (length <= slots))
    checks.check_values("lengths", lengths, fits)
    if update is not None and update.cos is not None and (lengths > update.cos.shape[0]).any():
        raise checks.shape_error("cos", update.cos, f"a row for each of the {int(lengths.max())} positions")
    if options.page_table is not None:
        stray = options.page_table[stray_pages(k_cache, lengths, options.page_table)]
        if stray.numel():
            raise ValueError(
                f"page_table holds {stray[0].item()}; expected a page in [0, {k_cache.shape[0] - 1}]"
            )


def cache_update(
    q: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None
) -> CacheUpdate | None:
    if k is None or v is None:
        if k is not None or v is not None or cos is not None or sin is not None:
            raise ValueError("k or v is None; expected both whenever any of k, v, cos and sin is given")
        return None
    batch, _, queries, size = q.shape
    _, heads, _, value_size = v_cache.shape
    dtypes = (q.dtype,)
    device = q.device
    checks.check_tensor("k", k, (batch, heads, queries, size), dtypes, device)
    checks.check_tensor("v", v, (batch, heads, queries, value_size), dtypes, device)
    if cos is None or sin is None:
        if cos is not sin:
            raise ValueError("one of cos and sin is None; expected both or neither")
        return CacheUpdate(k, v)
    checks.check_kind("cos", cos, checks.FLOATING, device)
    shape = cos.shape
    if len(shape) != 2 or 2 * shape[1] != size or not shape[0]:
        raise checks.shape_error("cos", cos, f"[positions, D / 2] with D = {size}")
    checks.check_tensor("sin", sin, shape, checks.FLOATING, device)
    dtype = accumulator(q)
    if cos.dtype is not dtype or sin.dtype is not dtype:
        cos = cos.to(dtype)
        sin = sin.to(dtype)
    return CacheUpdate(k, v, contiguous(cos), contiguous(sin))
