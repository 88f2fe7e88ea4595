"""torch's encoder and decoder layers, built from fastlm's modules."""

import functools
from typing import Any

from torch import Tensor, nn

from fastlm.nn.attention import MultiheadAttention, is_nested, nest, unnest
from fastlm.nn.modules import LayerNorm, Linear

_PARTS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.LayerNorm: LayerNorm,
    nn.Linear: Linear,
}


class _WithOurParts(nn.Module):
    """torch builds and initialises the parts, so a seed gives the same weights."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for part in self.children():
            part.__class__ = _PARTS.get(type(part), type(part))


class TransformerEncoderLayer(_WithOurParts, nn.TransformerEncoderLayer):
    """torch.nn.TransformerEncoderLayer, without the shortcut that skips its submodules in eval mode."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attend = functools.partial(
            self._sa_block, attn_mask=src_mask, key_padding_mask=src_key_padding_mask, is_causal=is_causal
        )
        if not is_nested(src):
            return self._run_blocks(src, attend)
        packed, lengths = unnest(src)
        return nest(self._run_blocks(packed, lambda x: unnest(attend(nest(x, lengths)))[0]), lengths)

    def _run_blocks(self, x: Tensor, attend: Any) -> Tensor:
        if self.norm_first:
            x = x + attend(self.norm1(x))
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x + attend(x))
        return self.norm2(x + self._ff_block(x))


class TransformerDecoderLayer(_WithOurParts, nn.TransformerDecoderLayer):
    """torch.nn.TransformerDecoderLayer."""
