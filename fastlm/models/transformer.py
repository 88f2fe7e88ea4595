"""The language model, written once over fastlm's operations."""

import math
import os
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import fastlm
from fastlm.models.checkpoint import Checkpoint
from fastlm.models.config import Config
from fastlm.models.config_json import TOKEN_IDS
from fastlm.models.layers import Layer, Norm, Projection, parameter
from fastlm.models.layouts import Cache, CachedLayout, DenseLayout, Layout, PackedLayout
from fastlm.models.positions import rotary_tables, sinusoids
from fastlm.models.saving import staged_checkpoint, write_json
from fastlm.models.weights import Weights, write_weights
from fastlm.ops.linear import embedding

IGNORED_LABEL = -100


class Output(NamedTuple):
    logits: Tensor | None  # [batch, length, vocabulary]; None when there are labels
    loss: Tensor | None


class Transformer(nn.Module):
    """GPT-2 or a model of the Llama family, with random weights unless it comes from `from_pretrained`.

    Example:
        model = fastlm.Transformer.from_pretrained("openai-community/gpt2", device="cpu")
        ids = torch.tensor([[15496, 11, 995]])
        logits = model(ids).logits
        loss = model(ids, labels=ids).loss
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not isinstance(config, Config):
            raise TypeError(f"config is a {type(config).__name__}; expected a Config (see Config.create)")
        self.config = config
        self.generation_config: dict[str, Any] = {}
        # A tied embedding is the head's weight.
        self.token_embedding = None if config.tied else parameter(config.vocab_size, config.width)
        self.position_embedding = None if config.rotary else parameter(config.context, config.width)
        if self.position_embedding is not None:
            self.position_embedding.requires_grad = not config.sinusoidal
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.head = Projection(config.width, config.vocab_size, bias=False, norm=Norm(config, config.width))
        if self.device.type != "meta":
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
    ) -> "Transformer":
        """Loads safetensors from a folder or the Hugging Face hub, in eval mode.

        The dtype defaults to the checkpoint's own, and the device to the GPU if there is one.
        """
        return cls.from_checkpoint(Checkpoint(name_or_folder), dtype, device, packed=False)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        dtype: torch.dtype | str | None,
        device: torch.device | str | None,
        *,
        packed: bool,
    ) -> "Transformer":
        weights = Weights(checkpoint, dtype, device)
        model = cls._assemble(weights.config, weights.read, packed)
        weights.refuse_unread()
        model.generation_config = dict(checkpoint.optional_settings("generation_config.json").values)
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes config.json, generation_config.json and model.safetensors, as transformers reads them.

        They replace an older checkpoint all at once, and other files stay; see `staged_checkpoint`.
        """
        if not hasattr(self.head, "weight"):
            raise ValueError("this model is packed for inference; save the model that it was packed from")
        config = self.config.to_dict() | {"dtype": str(self.dtype).removeprefix("torch.")}
        token_ids = {key: config[key] for key in TOKEN_IDS if config[key] is not None}
        with staged_checkpoint(folder) as stage:
            write_json(stage / "config.json", config)
            write_json(stage / "generation_config.json", token_ids | self.generation_config)
            write_weights(stage, self.config, self.state_dict())

    def packed(self) -> "Transformer":
        """A copy for inference alone, sharing no memory with this model; itself if it is such a copy."""
        if not hasattr(self.head, "weight"):
            return self

        def read(name: str, shape: torch.Size) -> Tensor:
            return self.get_parameter(name).detach().clone(memory_format=torch.contiguous_format)

        model = self._assemble(self.config, read, packed=True)
        model.generation_config = dict(self.generation_config)
        return model

    @classmethod
    def _assemble(
        cls, config: Config, read: Callable[[str, torch.Size], Tensor], packed: bool
    ) -> "Transformer":
        """Packs each weight as it is read, so that no more than one is ever held twice."""
        with torch.device("meta"):
            model = cls(config)
        # Children come first: a projection is packed with its norm.
        for prefix, module in reversed(list(model.named_modules())):
            for name, blank in list(module.named_parameters(prefix, recurse=False)):
                value = nn.Parameter(
                    read(name, blank.shape), requires_grad=blank.requires_grad and not packed
                )
                setattr(module, name.rpartition(".")[2], value)
            if packed and isinstance(module, Projection):
                module.pack()
        return model.eval()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """GPT-2's scheme: what adds to the residual stream starts smaller in a deeper model."""
        for name, value in self.named_parameters():
            if name.endswith("bias"):
                value.zero_()
            elif name == "position_embedding" and self.config.sinusoidal:
                # As large as fresh token embeddings, which waves of amplitude 1 would drown.
                value.copy_(sinusoids(*value.shape) * math.sqrt(2) * self.config.init_std)
            elif name.endswith("norm.weight"):
                value.fill_(1.0)
            elif name.endswith(("output.weight", "down.weight")):
                value.normal_(std=self.config.init_std / math.sqrt(2 * self.config.layers))
            else:
                value.normal_(std=self.config.init_std)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def forward(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Output:
        """The next-token logits or, with labels, only their mean cross-entropy. Tensors are [batch, length].

        attention_mask: 0 marks padding, on either side. Its logits mean nothing and its labels are ignored.
        position_ids: a new document starts wherever a position is not the one before it plus one.
        labels: aligned with input_ids; each but a document's first is predicted, unless it is -100.
        cache: a KVCache, which the tokens are appended to. There are no gradients then.
        """
        self._check_indices("input_ids", input_ids, None, self.config.vocab_size)
        shape = input_ids.shape
        real = None if attention_mask is None else self._real_tokens(attention_mask, shape, cache is not None)
        if cache is not None:
            if labels is not None or position_ids is not None:
                raise ValueError("a cache came with labels or position_ids; expected neither with a cache")
            if not isinstance(cache, Cache):
                raise TypeError(f"cache is a {type(cache).__name__}; expected a fastlm.KVCache")
            if not cache.serves(self):
                raise ValueError("cache was made for another model, dtype or device; expected KVCache(model)")
            return Output(self._continue(input_ids, real, cache), None)
        if labels is not None:
            self._check_indices("labels", labels, shape, self.config.vocab_size, also=IGNORED_LABEL)
        if real is None and position_ids is None:
            return self._forward_dense(input_ids, labels)
        return self._forward_packed(input_ids, real, position_ids, labels)

    def hidden_states(self, ids: Tensor, positions: Tensor | None, layout: Layout) -> Tensor:
        """The input [tokens, width] of `head` for unchecked ids [tokens]. Rotary models need no positions."""
        hidden = self._embed(ids, positions)
        for layer in self.layers:
            hidden = layer(hidden, layout)
        return hidden

    def cached_states(self, ids: Tensor, layout: CachedLayout) -> Tensor:
        """`hidden_states` for ids [batch, length] that end at the layout's lengths."""
        return self.hidden_states(ids.flatten(), self._cached_positions(ids, layout), layout)

    def fill_cache(self, ids: Tensor, layout: CachedLayout, rows: Tensor | None) -> Tensor | None:
        """Those rows of `cached_states`, if any. The others stop at the last layer's attention."""
        hidden = self._embed(ids.flatten(), self._cached_positions(ids, layout))
        *layers, last = typing.cast(list[Layer], self.layers)
        for layer in layers:
            hidden = layer(hidden, layout)
        attended = last.attend(hidden, layout)
        return None if rows is None else last.finish(hidden[rows], attended[rows])

    def _embed(self, ids: Tensor, positions: Tensor | None) -> Tensor:
        table = self.head.operands()[0] if self.token_embedding is None else self.token_embedding
        hidden = embedding(ids, table)
        if self.position_embedding is not None:
            assert positions is not None
            hidden = hidden + embedding(positions, self.position_embedding)
        if self.training and self.config.embedding_dropout:
            hidden = functional.dropout(hidden, self.config.embedding_dropout)
        return hidden

    def _cached_positions(self, ids: Tensor, layout: CachedLayout) -> Tensor | None:
        if self.position_embedding is None:
            return None
        positions = layout.lengths[:, None] + torch.arange(-ids.shape[1], 0, device=ids.device)
        return positions.clamp(0, self.config.context - 1).flatten()  # only padding is out of range

    def _forward_dense(self, ids: Tensor, labels: Tensor | None) -> Output:
        batch, length = ids.shape
        self._check_length(length)
        positions = torch.arange(length, device=ids.device)
        layout = DenseLayout(batch, *rotary_tables(self.config, positions))
        hidden = self.hidden_states(ids.flatten().long(), positions.repeat(batch), layout)
        if labels is None:
            return Output(self.head(hidden).view(batch, length, -1), None)
        return Output(None, self._loss(hidden, labels.flatten(), (positions == 0).repeat(batch)))

    def _forward_packed(
        self, ids: Tensor, real: Tensor | None, positions: Tensor | None, labels: Tensor | None
    ) -> Output:
        """Leaves the padding out, so that it costs nothing and neither side of it needs a rule of its own."""
        if real is None:
            real = torch.ones_like(ids, dtype=torch.bool)
        rows, columns = real.nonzero(as_tuple=True)
        if positions is None:
            self._check_length(int(real.sum(1).max()))
            positions = real.cumsum(1) - 1
        else:
            if isinstance(positions, Tensor) and positions.shape == (1, ids.shape[1]):
                positions = positions.expand_as(ids)
            self._check_indices("position_ids", positions, ids.shape, self.config.context, where=real)
        positions = positions[rows, columns].long()
        is_first = functional.pad((positions.diff() != 1) | (rows.diff() != 0), (1, 0), value=True)
        starts = functional.pad(is_first.nonzero().flatten(), (0, 1), value=len(rows)).int()
        layout = PackedLayout(starts, int(starts.diff().max()), *rotary_tables(self.config, positions))
        hidden = self.hidden_states(ids[rows, columns].long(), positions, layout)
        if labels is not None:
            return Output(None, self._loss(hidden, labels[rows, columns], is_first))
        padded = hidden.new_zeros(*ids.shape, self.config.width).index_put((rows, columns), hidden)
        return Output(self.head(padded), None)

    @torch.no_grad()
    def _continue(self, ids: Tensor, real: Tensor | None, cache: Cache) -> Tensor:
        batch, length = ids.shape
        if real is None:
            hidden = self.cached_states(ids.long(), cache.extend([length] * batch))
            return self.head(hidden).view(batch, length, -1)
        counts = real.sum(1).tolist()
        real_first = real.logical_not().argsort(dim=1, stable=True)[:, : max(counts)]
        hidden = self.cached_states(ids.gather(1, real_first).long(), cache.extend(counts))
        padded = hidden.new_zeros(batch, length, self.config.width)
        padded[torch.arange(batch, device=ids.device)[:, None], real_first] = hidden.unflatten(0, (batch, -1))
        return self.head(padded)

    def _loss(self, hidden: Tensor, labels: Tensor, is_first: Tensor) -> Tensor:
        assert self.head.norm is not None
        # The roll brings the very first label to the end, and that one is ignored.
        targets = labels.long().masked_fill(is_first, IGNORED_LABEL).roll(-1)
        normed = self.head.norm(hidden)
        return fastlm.linear_cross_entropy(normed, self.head.weight, targets, ignore_index=IGNORED_LABEL)

    def _check_length(self, length: int) -> None:
        if length > self.config.context:
            raise ValueError(f"input_ids has {length} tokens; the model's context is {self.config.context}")

    def _check_tensor(self, name: str, tensor: Tensor, shape: torch.Size | None) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor [batch, length]")
        if tensor.dim() != 2 or tensor.numel() == 0 or (shape is not None and tensor.shape != shape):
            expected = "[batch, length], neither of them 0" if shape is None else list(shape)
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; expected the model's device, {self.device}")

    def _check_indices(
        self,
        name: str,
        indices: Tensor,
        shape: torch.Size | None,
        limit: int,
        *,
        also: int | None = None,
        where: Tensor | None = None,
    ) -> None:
        self._check_tensor(name, indices, shape)
        if indices.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"{name} has dtype {indices.dtype}; expected torch.int64 or torch.int32")
        wrong = (indices < 0) | (indices >= limit)
        if also is not None:
            wrong &= indices != also
        if where is not None:
            wrong &= where
        if wrong.any():
            raise ValueError(f"{name} holds {int(indices[wrong][0])}; expected values in [0, {limit})")

    def _real_tokens(self, mask: Tensor, shape: torch.Size, cached: bool) -> Tensor | None:
        """True where a token is not padding; None if none is."""
        if cached and isinstance(mask, Tensor) and mask.dim() == 2:
            mask = mask[:, -shape[1] :]  # loops written for transformers pass the past tokens' mask too
        self._check_tensor("attention_mask", mask, shape)
        real = mask == 1
        if real.all():
            return None
        if (wrong := ~real & (mask != 0)).any():
            raise ValueError(f"attention_mask holds {mask[wrong][0].item()}; expected 1, or 0 for padding")
        if not real.any():
            raise ValueError("attention_mask is all 0; expected at least one token that is not padding")
        return real
