"""How the rows of the hidden state [tokens, width] form sequences, and so how they attend to each other."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

import fastlm

Window = tuple[int, int] | None


class DenseLayout(NamedTuple):
    """`batch` sequences of one length."""

    batch: int
    cos: Tensor | None  # [length, head size / 2]
    sin: Tensor | None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: Window, dropout_p: float) -> Tensor:
        q, k = _rotate(q, k, self.cos, self.sin)
        return fastlm.attention(q, k, v, causal=True, window=window, dropout_p=dropout_p)


class PackedLayout(NamedTuple):
    """Documents end to end, with no padding."""

    starts: Tensor  # int32 [documents + 1]
    longest: int
    cos: Tensor | None  # [tokens, head size / 2]
    sin: Tensor | None
    batch: int = 1

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: Window, dropout_p: float) -> Tensor:
        q, k = _rotate(q, k, self.cos, self.sin)
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        out = fastlm.varlen_attention(
            q,
            k,
            v,
            self.starts,
            self.starts,
            max_seqlen_q=self.longest,
            max_seqlen_k=self.longest,
            causal=True,
            window=window,
            dropout_p=dropout_p,
        )
        return out.transpose(0, 1).unsqueeze(0)


class CachedLayout(NamedTuple):
    """The newest tokens of `batch` sequences in a paged cache. Any before position 0 are padding."""

    batch: int
    keys: list[Tensor]  # by layer, [pages, kv heads, page size, head size]
    values: list[Tensor]
    page_table: Tensor  # int32 [batch, pages a sequence]
    lengths: Tensor  # int32 [batch], the newest tokens included
    cos: Tensor | None  # [positions, head size / 2]
    sin: Tensor | None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, window: Window, dropout_p: float) -> Tensor:
        _, keys, values, page_table, lengths, cos, sin = self
        return fastlm.paged_attention(
            q, keys[layer], values[layer], page_table, lengths, k=k, v=v, cos=cos, sin=sin, window=window
        )


Layout = DenseLayout | PackedLayout | CachedLayout


@runtime_checkable
class Cache(Protocol):
    """What a Transformer needs of a KVCache."""

    def serves(self, model: Any) -> bool:
        """Whether it was made for a model of this config, dtype and device."""

    def extend(self, counts: list[int]) -> CachedLayout:
        """Lengthens sequence b by counts[b] tokens. The layout takes max(counts) each, padding last."""


def _rotate(q: Tensor, k: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        return q, k
    return fastlm.rotary(q, cos, sin), fastlm.rotary(k, cos, sin)
