"""Attention over a dense batch, over packed sequences and over a KV cache."""

from typing import Any

from torch import Tensor

from fastlm import backends
from fastlm.ops import attention_checks as arguments
from fastlm.ops import attention_passes as passes
from fastlm.ops import checks, dispatch, library
from fastlm.ops.attention_checks import Window
from fastlm.ops.layout import empty_heads, lay_out_like, unit_stride
from fastlm.options import AttentionOptions, CacheUpdate
from fastlm.reference import attention as reference

# The result is `out`, or `(out, lse)` if return_lse is set, which a plain annotation cannot say.
Result = Any


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Result:
    """Attention of q [B,H,Lq,D] over k [B,Hkv,Lk,D] and v [B,Hkv,Lk,Dv], in one dtype; Hkv divides H.

    Query i stands at position p = i + Lk - Lq. Scores are scale * q.k, then softcap, then bias and ALiBi,
    then the masks. A query that sees no key gives zeros, and a key that no query sees may hold anything.

    Args:
        mask: bool, 4-D, broadcasting to [B,H,Lq,Lk]; True is visible.
        key_mask: bool [B,Lk]; False is padding.
        bias: shaped like `mask`, in q's dtype or float32; -inf hides.
        causal: shows the keys j <= p.
        window: (left, right) shows p - left <= j <= p + right; None leaves a side open.
        scale: 1 / sqrt(D) by default.
        softcap: replaces a score s by softcap * tanh(s / softcap).
        alibi_slopes: [H] or [B,H]; adds -slope * |p - j|.
        sinks: [H]; one more score in each row's denominator.
        dropout_p: the share of weights dropped, in [0, 1); torch.manual_seed governs which.
        return_lse: also return each row's log-sum-exp, float32 [B,H,Lq].

    Returns:
        [B,H,Lq,Dv] in q's dtype, lying in memory as [B,Lq,H,Dv] if q does.

    Example:
        q, k, v = torch.randn(3, 2, 8, 1024, 64)
        out = fastlm.attention(q, k, v, causal=True, window=(255, 0))
    """
    if dispatch.any_autocast():
        q, k, v = dispatch.autocast(q, k, v)
    arguments.check_heads(q, k, v, ("k", "v"), "B,H,L,D")
    batch = q.shape[0]
    if k.shape[0] != batch:
        raise checks.shape_error("k", k, f"q's batch size, {batch}")
    options = AttentionOptions(
        *arguments.score_fields(q, causal, window, scale, softcap),
        *arguments.mask_fields(q, k, mask, key_mask, bias),
        *arguments.head_fields(q, batch, alibi_slopes, sinks),
        *arguments.dropout_fields(q, dropout_p),
    )
    out, lse = passes.attend(q, k, v, options, return_lse)
    return (out, lse) if return_lse else out


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Result:
    """`attention` within each of several sequences, packed as q [Tq,H,D], k [Tk,Hkv,D] and v [Tk,Hkv,Dv].

    Sequence s owns the rows cu_seqlens[s]:cu_seqlens[s + 1]; both tensors are integer [sequences + 1] and
    rise from 0 to the number of tokens. `max_seqlen_q` and `max_seqlen_k` bound the lengths; without them a
    GPU waits for the host. Returns [Tq,H,Dv] and, with `return_lse`, float32 [H,Tq].

    Example:
        q, k, v = torch.randn(3, 300, 8, 64)
        starts = torch.tensor([0, 100, 300], dtype=torch.int32)
        out = fastlm.varlen_attention(q, k, v, starts, starts, causal=True)
    """
    if dispatch.any_autocast():
        q, k, v = dispatch.autocast(q, k, v)
    arguments.check_heads(q, k, v, ("k", "v"), "tokens,H,D")
    query_starts, max_queries = arguments.packed_starts("q", cu_seqlens_q, max_seqlen_q, q)
    key_starts, max_keys = arguments.packed_starts("k", cu_seqlens_k, max_seqlen_k, k)
    if key_starts.shape != query_starts.shape:
        raise checks.shape_error(
            "cu_seqlens_k", key_starts, f"that of cu_seqlens_q, {list(query_starts.shape)}"
        )
    options = AttentionOptions(
        *arguments.score_fields(q, causal, window, scale, softcap),
        *(None, None, None),
        *arguments.head_fields(q, query_starts.shape[0] - 1, alibi_slopes, sinks),
        *arguments.dropout_fields(q, dropout_p),
        query_starts,
        key_starts,
        max_queries,
        max_keys,
    )
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (q, k, v))
    out, lse = passes.attend(q, k, v, options, return_lse)
    out = out.transpose(1, 2).squeeze(0)
    return out if lse is None else (out, lse.squeeze(0))


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None,
    lengths: Tensor,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    causal: bool = True,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """`attention` of the newest tokens q [B,H,Lq,D] over a KV cache. It has no gradients.

    Args:
        k_cache, v_cache: [pages,Hkv,page_size,D], or [B,Hkv,capacity,D] if `page_table` is None.
        page_table: int32 [B, pages a sequence]; key j lies in page page_table[b, j // page_size].
        lengths: int32 [B], the number of keys of each sequence, the Lq newest included. Where it is below
            Lq, the first queries are padding.
        k, v: [B,Hkv,Lq,D], the newest keys and values, which are first stored in the caches.
        cos, sin: [positions, D / 2]; q and k are first rotated by their positions' rows, as by `rotary`.

    A length or a page out of range raises on the CPU, and gives NaN for that sequence on a GPU.

    Example:
        k_cache, v_cache = torch.zeros(2, 1, 2, 256, 64)
        q, k, v = torch.randn(1, 8, 1, 64), torch.randn(1, 2, 1, 64), torch.randn(1, 2, 1, 64)
        lengths = torch.tensor([1], dtype=torch.int32)
        out = fastlm.paged_attention(q, k_cache, v_cache, None, lengths, k=k, v=v)
    """
    if dispatch.any_autocast() and isinstance(k_cache, Tensor):
        # The caches are written in place, so they set the dtype.
        q, k, v = (new if new is None else new.to(k_cache.dtype) for new in (q, k, v))  # type: ignore[assignment]
    arguments.check_heads(q, k_cache, v_cache, ("k_cache", "v_cache"), "B,H,L,D")
    alibi_slopes, sinks = arguments.head_fields(q, q.shape[0], alibi_slopes, sinks)
    lengths, page_table = arguments.cache_fields(q, k_cache, page_table, lengths)
    options = AttentionOptions(
        *arguments.score_fields(q, causal, window, scale, softcap),
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        key_lengths=lengths,
        page_table=page_table,
    )
    update = arguments.cache_update(q, v_cache, k, v, cos, sin)
    if update is not None:
        checks.check_writable("k_cache", k_cache)
        checks.check_writable("v_cache", v_cache)
    sources = (k, v, cos, sin, alibi_slopes, sinks)
    way = dispatch.route(q, k_cache, v_cache, page_table, lengths, *sources)
    if way == dispatch.DIRECT:
        out, lse = _attend_to_cache(q, k_cache, v_cache, update, options, return_lse)
    elif way == dispatch.AUTOGRAD:
        out, lse = _WithoutGradient.run(q, k_cache, v_cache, update, options, return_lse, *sources)
    elif way == dispatch.TRACED and not dispatch.need_gradient(q, k_cache, v_cache, *sources):
        out, lse = _registered(q, k_cache, v_cache, *(update or [None] * 4), options, return_lse)
    else:
        dispatch.leave_kernels("attention", "it is transformed, or given a tensor subclass")
        if update is not None:
            q = reference.cache_append(q, k_cache, v_cache, update, options)
        out, lse = passes.by_reference(q, k_cache, v_cache, options, return_lse)
    return (out, lse) if return_lse else out


def _attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    update: CacheUpdate | None,
    options: AttentionOptions,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    filled = q.numel() and v_cache.numel()
    # A cache is written in place, so one whose strides do not suit the kernels cannot be copied for them.
    suitable = filled and unit_stride(k_cache) is k_cache and unit_stride(v_cache) is v_cache
    # The CPU's kernels check lengths and pages themselves, at far less cost.
    if q.is_cpu and not (suitable and backends.candidates(q) == ("cpu",)):
        arguments.check_cache_values(k_cache, options, update)
    if update is not None:
        if suitable:
            q = unit_stride(q)
            update = CacheUpdate(unit_stride(update.k), unit_stride(update.v), update.cos, update.sin)
            if not return_lse:
                out = empty_heads(q, v_cache.shape[3])
                if backends.launch("append_and_attend", q, k_cache, v_cache, out, update, options):
                    return out, None
            rotated = None if update.cos is None else empty_heads(q, q.shape[3])
            if backends.launch("cache_append", q, k_cache, v_cache, rotated, update, options):
                return passes.forward(
                    q if rotated is None else rotated, k_cache, v_cache, options, return_lse
                )
        q = lay_out_like(q, reference.cache_append(q, k_cache, v_cache, update, options))
    if not filled:
        return passes.by_reference(q, k_cache, v_cache, options, return_lse)
    return passes.forward(q, k_cache, v_cache, options, return_lse)


class _WithoutGradient(dispatch.Function):
    """Lets a cached call run outside torch.no_grad, yet never lose a gradient in silence."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor | None]:
        return _attend_to_cache(*call[:6])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        _refuse_gradient()


def _refuse_gradient(*call: Any) -> None:
    raise RuntimeError("paged_attention has no gradient; train with attention or varlen_attention")


def _blank_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    options: AttentionOptions,
    return_lse: bool,
) -> passes.Results:
    return passes.blank(q, k_cache, v_cache, options, return_lse)


def _attend_traced(*call: Any) -> passes.Results:
    q, k_cache, v_cache, k, v, cos, sin, options, return_lse = call
    update = None if k is None else CacheUpdate(k, v, cos, sin)
    out, lse = _attend_to_cache(q, k_cache, v_cache, update, options, return_lse)
    return lay_out_like(q, out), lse


_registered = library.define(
    "paged_attention", _blank_cached, _attend_traced, _refuse_gradient, mutates=("k_cache", "v_cache")
)
