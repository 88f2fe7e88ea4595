"""The cases of attention: dense, packed and cached."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.ops.sampling import random_seeds
from fastlm.options import AttentionOptions
from fastlm.reference.attention import dropout_keeps
from fastlm.validation import formulas
from fastlm.validation.accuracy import Mismatch, assert_accurate
from fastlm.validation.trial import ALL, NATIVE, NOT_CUDA, TILED, Trial, case, restride


def check_dense(
    trial: Trial,
    batch: int,
    heads: tuple[int, int],
    lengths: tuple[int, int],
    size: int,
    *,
    value_size: int | None = None,
    mask: tuple[int, ...] | None = None,
    bias: tuple[int, ...] | None = None,
    bias_dtype: torch.dtype | None = None,
    padding: bool = False,
    alibi: bool = False,
    sinks: bool = False,
    dropout_p: float = 0.0,
    lse: bool = False,
    layout: str = "contiguous",
    gradients: bool = True,
    **settings: Any,
) -> None:
    """`heads` and `lengths` are those of q and of k; `mask` and `bias` are shapes. Padded keys hold NaN."""
    queries, keys = lengths
    q = trial.normal(batch, heads[0], queries, size)
    k = trial.normal(batch, heads[1], keys, size)
    v = trial.normal(batch, heads[1], keys, value_size or size)
    visible = given_mask = key_mask = scores = None
    if mask:
        visible = given_mask = trial.uniform(*mask) < 0.7
        given_mask[..., 1::7, :] = False
        given_mask[..., : mask[2] // 2, 64:128] = False
    if padding:
        key_mask = trial.uniform(batch, keys) < 0.9
        key_mask[0, keys // 2 + 1 :] = False
        key_mask[1:, : keys // 3] = False
        k = k.masked_fill(~key_mask[:, None, :, None], math.nan)
        v = v.masked_fill(~key_mask[:, None, :, None], math.nan)
        visible = key_mask[:, None, None] if visible is None else visible & key_mask[:, None, None]
    if bias:
        scores = trial.normal(*bias, dtype=bias_dtype).masked_fill(trial.uniform(*bias) < 0.1, -math.inf)
    settings["alibi_slopes"] = trial.uniform(batch, heads[0]) / 4 if alibi else None
    dropout = _Dropout(trial, dropout_p, (batch, heads[0], queries, keys))

    def run(**tensors: Any) -> Any:
        dropout.rewind()
        masks: dict[str, Any] = {"mask": given_mask, "key_mask": key_mask}
        return fastlm.attention(**tensors, **masks, dropout_p=dropout_p, return_lse=lse, **settings)

    def formula(**tensors: Any) -> Any:
        return formulas.attention(**tensors, mask=visible, dropout=dropout.factors, **settings)[: 1 + lse]

    inputs = {name: restride(tensor, layout) for name, tensor in zip("qkv", (q, k, v), strict=True)}
    trial.compare(run, formula, inputs | {"bias": scores, "sinks": _sinks(trial, heads[0], sinks)}, gradients)


def _sinks(trial: Trial, heads: int, wanted: bool) -> Tensor | None:
    return trial.normal(heads) + 1 if wanted else None


class _Dropout:
    """Learns the seed that the next call will draw, and from it what multiplies each weight."""

    def __init__(self, trial: Trial, p: float, shape: tuple[int, ...]) -> None:
        self._generator: Any = torch.cuda if trial.device.type == "cuda" else torch
        self._state = self._generator.get_rng_state()
        self.factors = None
        if p:
            options = AttentionOptions(1.0, dropout_p=p, dropout_seed=random_seeds(1, trial.device))
            self.factors = dropout_keeps(shape, options).double() / (1 - p)

    def rewind(self) -> None:
        self._generator.set_rng_state(self._state)


def check_packed(
    trial: Trial,
    heads: tuple[int, int],
    lengths: Sequence[tuple[int, int]],
    size: int,
    *,
    alibi: bool = False,
    sinks: bool = False,
    dropout_p: float = 0.0,
    **settings: Any,
) -> None:
    """`lengths` holds each sequence's number of queries and of keys."""
    queries, keys = (list(side) for side in zip(*lengths, strict=True))
    starts = [trial.tensor([0, *itertools.accumulate(side)], torch.int32) for side in (queries, keys)]
    slopes = trial.uniform(len(lengths), heads[0]) / 4 if alibi else None
    dropout = _Dropout(trial, dropout_p, (len(lengths), heads[0], max(queries), max(keys)))

    def run(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        dropout.rewind()
        given = {"alibi_slopes": slopes, "sinks": sinks, "dropout_p": dropout_p, **settings}
        return fastlm.varlen_attention(q, k, v, *starts, return_lse=True, **given)

    def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        results = []
        for index, parts in enumerate(zip(q.split(queries), k.split(keys), v.split(keys), strict=True)):
            given = {"sinks": sinks, **settings}
            if slopes is not None:
                given["alibi_slopes"] = slopes[index]
            if dropout.factors is not None:
                given["dropout"] = dropout.factors[index, :, : queries[index], : keys[index]]
            results.append(formulas.attention(*(part.transpose(0, 1) for part in parts), **given))
        out, lse = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
        return out.transpose(0, 1), lse

    inputs = {
        "q": trial.normal(sum(queries), heads[0], size),
        "k": trial.normal(sum(keys), heads[1], size),
        "v": trial.normal(sum(keys), heads[1], size),
        "sinks": _sinks(trial, heads[0], sinks),
    }
    trial.compare(run, formula, inputs)


class _Cache:
    """Shuffled pages, or one row for each sequence, with NaN in every unused slot and -1 for unused pages."""

    def __init__(self, trial: Trial, lengths: Sequence[int], page_size: int | None) -> None:
        self.pages = len(lengths)
        self.page_size = page_size or max(lengths) + 3
        self.table = None
        owned = torch.arange(self.pages, device=trial.device).unsqueeze(1)
        if page_size:
            width = max(lengths) // page_size + 2
            self.pages *= width
            owned = trial.uniform(self.pages).argsort().view(-1, width)
            first = torch.arange(width, device=trial.device) * page_size
            self.table = owned.masked_fill(first >= trial.tensor(lengths, torch.int32).unsqueeze(1), -1).int()
        self._owned = owned

    def fill(self, values: Tensor, lengths: Sequence[int]) -> Tensor:
        """A cache that holds the first `lengths` positions of values [B,Hkv,L,D]."""
        cache = values.new_full((self.pages, values.shape[1], self.page_size, values.shape[3]), math.nan)
        for sequence, length in enumerate(lengths):
            position = torch.arange(length, device=values.device)
            page = self._owned[sequence, position // self.page_size]
            cache[page, :, position % self.page_size] = values[sequence, :, :length].transpose(0, 1)
        return cache


def check_cached(
    trial: Trial,
    heads: tuple[int, int],
    queries: int,
    lengths: Sequence[int],
    size: int,
    page_size: int | None = None,
    *,
    append: bool = False,
    rotate: bool = False,
    alibi: bool = False,
    sinks: bool = False,
    lse: bool = False,
    **settings: Any,
) -> None:
    """With `append`, the newest keys and values come with the call, as slices of one projection."""
    batch = len(lengths)
    new = trial.normal(batch, queries, heads[0] + 2 * heads[1], size).transpose(1, 2)
    q, k, v = new.split([heads[0], heads[1], heads[1]], 1)
    old = trial.normal(2, batch, heads[1], max(lengths), size)
    angles = trial.uniform(max(lengths), size // 2) * 2 * math.pi
    cache = _Cache(trial, lengths, page_size)
    held = [max(length - queries, 0) if append else length for length in lengths]
    caches = [cache.fill(values, held) for values in old]
    slopes = trial.uniform(batch, heads[0]) / 16 if alibi else None
    settings = {"causal": True, "sinks": _sinks(trial, heads[0], sinks), **settings}
    expected = {}

    def run(q: Tensor, **update: Any) -> Any:
        given = {"alibi_slopes": slopes, "return_lse": lse, **update, **settings}
        if rotate:
            given |= {"cos": angles.cos(), "sin": angles.sin()}
        counts = trial.tensor(lengths, torch.int32)
        return fastlm.paged_attention(q, caches[0], caches[1], cache.table, counts, **given)

    def formula(q: Tensor, k: Tensor | None, v: Tensor | None) -> Any:
        keys, values = expected[q.dtype] = old.to(q.dtype, copy=True)
        results = []
        for sequence, length in enumerate(lengths):
            query = q[sequence]
            if k is not None and v is not None:
                fresh = slice(held[sequence], length)
                real = slice(queries - (length - held[sequence]), queries)
                key = k[sequence, :, real]
                if rotate:
                    turn = (angles[fresh].cos(), angles[fresh].sin())
                    key = formulas.rotary(key, *turn)
                    query = torch.zeros_like(query)
                    query[:, real] = formulas.rotary(q[sequence, :, real], *turn)
                keys[sequence, :, fresh] = key
                values[sequence, :, fresh] = v[sequence, :, real]
            seen = (keys[sequence, :, :length], values[sequence, :, :length])
            slope = None if slopes is None else slopes[sequence]
            results.append(formulas.attention(query, *seen, alibi_slopes=slope, **settings))
        return [torch.stack(parts) for parts in zip(*results, strict=True)][: 1 + lse]

    trial.compare(run, formula, {"q": q, "k": k if append else None, "v": v if append else None}, False)
    for side, name in enumerate(("k_cache", "v_cache")):
        exact, plain = (cache.fill(expected[dtype][side], lengths) for dtype in (torch.float64, trial.dtype))
        if not torch.equal(caches[side].isnan(), exact.isnan()):
            raise Mismatch(f"{name} was not written in exactly the slots of the new tokens")
        assert_accurate(caches[side].nan_to_num(), exact.nan_to_num(), plain.nan_to_num(), name)


_EXTRAS: dict[str, Any] = {"softcap": 5.0, "alibi": True, "sinks": True}
_DOCUMENTS = [(70, 70), (0, 5), (1, 130), (9, 4), (3, 0), (33, 40)]

CASES = {
    "attention": [
        case("plain", TILED, check_dense, 1, (2, 2), (70, 150), 64),
        case("causal", TILED, check_dense, 1, (2, 1), (150, 150), 128, causal=True, layout="heads inside"),
        case("window", TILED, check_dense, 1, (2, 2), (140, 200), 32, window=(37, 5), lse=True),
        case("padding", NOT_CUDA, check_dense, 2, (2, 1), (70, 140), 80, padding=True, layout="unaligned"),
        case("aligned padding", TILED, check_dense, 2, (2, 1), (40, 400), 72, padding=True, causal=True),
        case("mask", NOT_CUDA, check_dense, 1, (2, 2), (90, 150), 40, mask=(1, 1, 90, 150), value_size=24),
        case("bias", NOT_CUDA, check_dense, 2, (2, 1), (33, 70), 16, bias=(1, 2, 33, 70), scale=-0.3),
        case("more queries than keys", NOT_CUDA, check_dense, 1, (2, 2), (90, 20), 1, causal=True, lse=True),
        case("head size 512", NOT_CUDA, check_dense, 1, (1, 1), (20, 35), 512, layout="every other"),
        case(
            "every option",
            NOT_CUDA,
            check_dense,
            *(2, (4, 2), (40, 75), 32),
            mask=(2, 4, 40, 75),
            bias=(2, 1, 1, 75),
            bias_dtype=torch.float32,
            padding=True,
            window=(50, None),
            lse=True,
            **_EXTRAS,
        ),
        case("dropout", NOT_CUDA, check_dense, 2, (2, 1), (40, 70), 32, dropout_p=0.3, causal=True),
        case("one query", ALL, check_dense, 2, (4, 2), (1, 300), 64, padding=True, gradients=False),
        case(
            "few queries",
            ALL,
            check_dense,
            *(2, (3, 1), (16, 90), 32),
            padding=True,
            window=(40, 3),
            lse=True,
            layout="negated",
            gradients=False,
            **_EXTRAS,
        ),
    ],
    "varlen_attention": [
        case("causal", TILED, check_packed, (2, 1), _DOCUMENTS, 64, causal=True),
        case(
            "every option",
            NOT_CUDA,
            check_packed,
            (2, 2),
            _DOCUMENTS,
            24,
            window=(20, 7),
            dropout_p=0.2,
            **_EXTRAS,
        ),
    ],
    "paged_attention": [
        case("contiguous", ALL, check_cached, (4, 2), 1, [1, 130, 0], 64, lse=True),
        case("decode", ALL, check_cached, (4, 1), 1, [33, 200, 1, 0], 128, 16, append=True, rotate=True),
        case("odd pages", ALL, check_cached, (3, 1), 5, [2, 77, 5], 32, 7, append=True, rotate=True),
        case("long", ALL, check_cached, (2, 1), 1, [3001, 5], 64, 256, append=True),
        case(
            "every option",
            ALL,
            check_cached,
            (4, 2),
            3,
            [600, 2],
            64,
            48,
            window=(300, 0),
            lse=True,
            **_EXTRAS,
        ),
        case("prefill", NOT_CUDA, check_cached, (2, 1), 70, [70, 150, 9], 80, 16, append=True, rotate=True),
        case(
            "not causal",
            NATIVE,
            check_cached,
            (2, 2),
            16,
            [40, 3],
            32,
            append=True,
            rotate=True,
            causal=False,
        ),
        case("one-slot pages", NATIVE, check_cached, (2, 1), 2, [37, 1], 128, 1, append=True, **_EXTRAS),
        case(
            "split window",
            NATIVE,
            check_cached,
            (2, 1),
            4,
            [2500, 700],
            32,
            100,
            append=True,
            window=(999, 0),
        ),
        *(
            case(
                f"group of {group}",
                NATIVE,
                check_cached,
                (2 * group, 2),
                2,
                [70, 9],
                64,
                16,
                append=True,
                rotate=True,
            )
            for group in (1, 3, 7, 8, 16, 32)
        ),
    ],
}
