"""MultiheadAttention. Its forward is written anew: torch's gives NaN where a query sees no key."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from fastlm.nn import functional
from fastlm.nn.modules import NeverSkipped
from fastlm.ops import checks, dispatch
from fastlm.ops.attention import varlen_attention


class MultiheadAttention(NeverSkipped, nn.MultiheadAttention):
    """torch.nn.MultiheadAttention, on `fastlm.attention`.

    With `need_weights=True`, torch's default, all the weights are formed; pass False for the fused kernel. A
    query that sees no key attends to nothing, and its weights are zero.

    Example:
        x = torch.randn(2, 128, 256)
        out, _ = fastlm.nn.MultiheadAttention(256, 4, batch_first=True)(x, x, x, need_weights=False)
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        masked = key_padding_mask is not None or attn_mask is not None
        if not functional.is_ordinary(query, key, value, key_padding_mask, attn_mask, self.out_proj.weight):
            simple = not (masked or need_weights or is_causal or self.add_zero_attn) and self.bias_k is None
            if simple and query is key is value and is_nested(query):
                return self._attend_nested(query), None
            arguments = (key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
            return super().forward(query, key, value, *arguments)
        self._check_inputs(query, key, value)
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint about attn_mask, which is None; expected both")
        batched = query.ndim == 3
        q, k, v = (self._split_heads(x) for x in self._project(query, key, value))
        padding, mask = self._read_masks(key_padding_mask, attn_mask, q.shape[:3], k.shape[2], batched)
        # torch takes the hint in just this case.
        is_causal = is_causal and padding is None and not need_weights
        k, v, padding, mask = self._append_keys(k, v, padding, None if is_causal else mask)
        dropout_p = self.dropout if self.training else 0.0
        weights = None
        if need_weights or dropout_p == 1:
            out, weights = _attend_explicitly(
                q, k, v, [x for x in (padding, mask) if x is not None], dropout_p
            )
            weights = weights.mean(1) if average_attn_weights else weights
            weights = (weights if batched else weights[0]) if need_weights else None
        else:
            out = functional.attend(q, k, v, mask, is_causal, dropout_p=dropout_p, **_padding_option(padding))
        out = out.permute(2, 0, 1, 3) if batched and not self.batch_first else out.transpose(1, 2)
        return functional.linear(out.reshape(query.shape), self.out_proj.weight, self.out_proj.bias), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.ndim not in (2, 3) or query.shape[-1] != self.embed_dim:
            raise checks.shape_error("query", query, f"2 or 3 dimensions, the last of size {self.embed_dim}")
        batch = 0 if self.batch_first else 1
        if key.ndim != query.ndim or key.shape[-1] != self.kdim:
            raise checks.shape_error("key", key, f"{query.ndim} dimensions, the last of size {self.kdim}")
        if query.ndim == 3 and key.shape[batch] != query.shape[batch]:
            raise checks.shape_error("key", key, f"the query's batch size, {query.shape[batch]}")
        if value.shape != (*key.shape[:-1], self.vdim):
            raise checks.shape_error("value", value, (*key.shape[:-1], self.vdim))

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        if not self._qkv_same_embed_dim:
            weights: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [functional.linear(*each) for each in zip((query, key, value), weights, biases, strict=True)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """To [B,H,L,D], from any of the module's layouts."""
        x = x.unflatten(-1, (self.num_heads, self.head_dim))
        if x.ndim == 3:
            return x.transpose(0, 1).unsqueeze(0)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)

    def _read_masks(
        self, padding: Tensor | None, mask: Tensor | None, rows: torch.Size, keys: int, batched: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Both as 4-D. Where they are boolean, True becomes visible."""
        batch, heads, queries = rows
        kinds = (torch.bool, *checks.FLOATING)
        if padding is not None:
            shape = (batch, keys) if batched else (keys,)
            checks.check_tensor("key_padding_mask", padding, shape, kinds, padding.device)
            padding = padding.reshape(batch, 1, 1, keys)
        if mask is not None:
            checks.check_kind("attn_mask", mask, kinds)
            if mask.shape != (queries, keys) and mask.shape != (batch * heads, queries, keys):
                expected = f"{[queries, keys]} or {[batch * heads, queries, keys]}"
                raise checks.shape_error("attn_mask", mask, expected)
            mask = mask[None, None] if mask.ndim == 2 else mask.unflatten(0, (batch, heads))
        padding, mask = (x if x is None or x.is_floating_point() else ~x for x in (padding, mask))
        return padding, mask

    def _append_keys(self, k: Tensor, v: Tensor, *masks: Tensor | None) -> Any:
        """The learned key and the zero key, which every query sees."""
        extras = []
        if self.bias_k is not None and self.bias_v is not None:
            extras.append([x.view(1, self.num_heads, 1, -1).to(k.dtype) for x in (self.bias_k, self.bias_v)])
        if self.add_zero_attn:
            extras.append([k.new_zeros(1, self.num_heads, 1, self.head_dim)] * 2)
        for pair in extras:
            k, v = (
                torch.cat([x, new.expand(len(x), -1, -1, -1)], 2) for x, new in zip((k, v), pair, strict=True)
            )
            masks = tuple(
                x if x is None else nn.functional.pad(x, (0, 1), value=x.dtype == torch.bool) for x in masks
            )
        return k, v, *masks

    def _attend_nested(self, nested: Tensor) -> Tensor:
        x, lengths = unnest(nested)
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=x.device)
        q, k, v = (part.unflatten(1, (self.num_heads, -1)) for part in self._project(x, x, x))
        out = varlen_attention(
            q,
            k,
            v,
            starts,
            starts,
            max_seqlen_q=max(lengths),
            max_seqlen_k=max(lengths),
            dropout_p=self.dropout if self.training else 0.0,
        )
        return nest(functional.linear(out.flatten(1), self.out_proj.weight, self.out_proj.bias), lengths)


def is_nested(x: Tensor) -> bool:
    """Of the kind that torch's TransformerEncoder makes of a padded batch, in eval mode."""
    return type(x) is Tensor and x.is_nested


def unnest(nested: Tensor) -> tuple[Tensor, list[int]]:
    """The sequences end to end, and their lengths."""
    sequences = nested.unbind()
    return torch.cat(sequences), [len(sequence) for sequence in sequences]


def nest(packed: Tensor, lengths: list[int]) -> Tensor:
    return torch.nested.as_nested_tensor(list(packed.split(lengths)))


def _padding_option(padding: Tensor | None) -> dict[str, Tensor]:
    if padding is None:
        return {}
    return {"bias": padding} if padding.is_floating_point() else {"key_mask": padding[:, 0, 0]}


def _attend_explicitly(
    q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], dropout_p: float
) -> tuple[Tensor, Tensor]:
    """The output and the weights [B,H,Lq,Lk], by the rules of `fastlm.attention`."""
    bias = blind = None
    for mask in masks:
        addend = mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
        bias = addend if bias is None else bias + addend
    if bias is not None:
        hidden = bias == -math.inf
        unseen = hidden.all(2).unsqueeze(3)
        blind = hidden.all(3, keepdim=True)
        q, k, v = q.masked_fill(blind, 0), k.masked_fill(unseen, 0), v.masked_fill(unseen, 0)
        bias = bias.masked_fill(blind, 0)
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    weights = functional.softmax(scores if bias is None else scores.add_(bias), -1)
    if blind is not None and (not dispatch.can_read(blind) or blind.any()):
        weights = weights.masked_fill(blind, 0)
    weights = nn.functional.dropout(weights, dropout_p)
    return weights @ v, weights
