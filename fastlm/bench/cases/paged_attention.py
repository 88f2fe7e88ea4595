"""One query for each sequence over its KV cache, 32 heads on 8. Shapes are batch x keys x head size."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Inputs, Setting, as_small_call
from fastlm.generation.cache import PAGE_SIZE

HEADS = 32
KV_HEADS = 8


def scatter_pages(cache: Tensor, page_table: Tensor) -> Tensor:
    """[B,Hkv,keys,D] as [pages,Hkv,page size,D], each page where the table says."""
    in_order = cache.unflatten(2, (-1, PAGE_SIZE)).transpose(1, 2).flatten(0, 1)
    return in_order[page_table.flatten().argsort()].contiguous()


def sdpa(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def folded_sdpa(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    """A group's heads as the queries of one head, so that SDPA reads each key once."""
    return F.scaled_dot_product_attention(q.view(len(q), KV_HEADS, -1, q.shape[-1]), k, v).reshape(q.shape)


def decode_case(setting: Setting, batch: int, keys: int, *, paged: bool) -> Case:
    """The rivals read a contiguous cache either way."""
    batch, keys, head_size = setting.size(batch, 2), setting.size(keys, 2 * PAGE_SIZE), setting.size(128, 32)

    def draw() -> Inputs:
        q = setting.randn(batch, HEADS, 1, head_size)
        k, v = (setting.randn(batch, KV_HEADS, keys, head_size) for _ in "kv")
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=setting.device)
        if not paged:
            return q, k, v, (k, v, None, lengths)
        pages = torch.randperm(batch * keys // PAGE_SIZE, dtype=torch.int32, device=setting.device)
        return q, k, v, (scatter_pages(k, pages), scatter_pages(v, pages), pages.view(batch, -1), lengths)

    ours = Contender(lambda q, k, v, cache: fastlm.paged_attention(q, *cache))
    return Case(
        f"decode-attention {'paged' if paged else 'contiguous'} {batch}x{keys}x{head_size}",
        setting.dtype,
        draw,
        setting.ours(ours, also_forced=True) | {"SDPA": Contender(sdpa), "folded": Contender(folded_sdpa)},
        setting.streaming,
        lambda q, k, v, cache: 2 * q.nbytes + k.nbytes + v.nbytes,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    for paged in (False, True):
        yield decode_case(setting, 1, 8192, paged=paged)


def gpu_table(setting: Setting) -> Iterator[Case]:
    for batch, keys in ((1, 65536), (64, 2048)):
        for paged in (False, True):
            yield decode_case(setting, batch, keys, paged=paged)
    yield as_small_call(decode_case(setting, 1, 512, paged=False))
