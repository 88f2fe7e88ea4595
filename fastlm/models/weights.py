"""Reads a Transformer's parameters from safetensors files in transformers' naming."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastlm.models.checkpoint import Checkpoint, read_settings
from fastlm.models.config import Config

DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float64": torch.float64,
}

# Our name for a module or parameter: the checkpoint's names for it, whose rows are joined in this order.
GPT2_NAMES = {
    "token_embedding": ("wte.weight",),
    "position_embedding": ("wpe.weight",),
    "layers.{}.qkv.norm": ("h.{}.ln_1",),
    "layers.{}.qkv": ("h.{}.attn.c_attn",),
    "layers.{}.output": ("h.{}.attn.c_proj",),
    "layers.{}.up.norm": ("h.{}.ln_2",),
    "layers.{}.up": ("h.{}.mlp.c_fc",),
    "layers.{}.down": ("h.{}.mlp.c_proj",),
    "head.norm": ("ln_f",),
    "head": ("lm_head",),
}
LLAMA_NAMES = {
    "token_embedding": ("embed_tokens.weight",),
    "layers.{}.qkv.norm": ("layers.{}.input_layernorm",),
    "layers.{}.qkv": (
        "layers.{}.self_attn.q_proj",
        "layers.{}.self_attn.k_proj",
        "layers.{}.self_attn.v_proj",
    ),
    "layers.{}.q_norm": ("layers.{}.self_attn.q_norm",),
    "layers.{}.k_norm": ("layers.{}.self_attn.k_norm",),
    "layers.{}.output": ("layers.{}.self_attn.o_proj",),
    "layers.{}.up.norm": ("layers.{}.post_attention_layernorm",),
    "layers.{}.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "layers.{}.down": ("layers.{}.mlp.down_proj",),
    "head.norm": ("norm",),
    "head": ("lm_head",),
}
HEAD = "lm_head.weight"
# Older checkpoints also hold constants that follow from the config.
CONSTANTS = (".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq")


class Weights:
    """The tensors of a checkpoint, read one at a time into the given dtype and device."""

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype | str | None, device: torch.device | str | None
    ) -> None:
        if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype is {dtype!r}; expected one of {', '.join(DTYPES)}")
        self._device = _usable_device(device)
        self._source = checkpoint.name
        self.config = Config.from_dict(checkpoint.settings("config.json").values)
        self._names = GPT2_NAMES if self.config.model_type == "gpt2" else LLAMA_NAMES
        self._places = _locate_tensors(checkpoint)
        self._unread = {name for name in self._places if not name.endswith(CONSTANTS)}
        self._head = self._find_head()
        self._dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or self._tensor(self._head).dtype

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """The Transformer's parameter of this name, in memory of its own."""
        sources = self._sources(name)
        value = torch.empty(shape, dtype=self._dtype, device=self._device)
        for source, rows in zip(sources, value.split(self._row_counts(len(sources), shape[0])), strict=True):
            # GPT-2's layers store their matrices as [in, out].
            target = rows.t() if source.startswith("h.") else rows
            stored = self._tensor(source)
            if stored.shape != target.shape:
                raise ValueError(
                    f"{self._source}: {source} has shape {list(stored.shape)}; "
                    f"config.json implies {list(target.shape)}"
                )
            target.copy_(stored)
            self._unread.discard(source)
        return value

    def refuse_unread(self) -> None:
        if self._unread:
            raise ValueError(
                f"{self._source} holds {len(self._unread)} tensors that the model in config.json has no "
                f"place for, such as {min(self._unread)}"
            )

    def _find_head(self) -> str:
        """Tied weights may be stored under either name or both. If the two differ, they are not tied."""
        (embedding,) = self._names["token_embedding"]
        if not self.config.tied:
            return HEAD
        if HEAD not in self._places:
            return embedding
        if embedding in self._places and not torch.equal(self._tensor(HEAD), self._tensor(embedding)):
            self.config = dataclasses.replace(self.config, tied=False)
        self._unread.discard(embedding)
        return HEAD

    def _sources(self, name: str) -> list[str]:
        if name == "head.weight":
            return [self._head]
        if name in self._names:
            return list(self._names[name])
        module, _, kind = name.rpartition(".")
        layer = re.findall(r"\d+", module)
        return [f"{source.format(*layer)}.{kind}" for source in self._names[re.sub(r"\d+", "{}", module)]]

    def _row_counts(self, parts: int, rows: int) -> list[int]:
        if parts == 3:
            kv_rows = self.config.kv_heads * self.config.head_size
            return [rows - 2 * kv_rows, kv_rows, kv_rows]
        return [rows // parts] * parts

    def _tensor(self, name: str) -> Tensor:
        if name not in self._places:
            raise ValueError(f"{self._source} has no tensor {name}, which the model in config.json needs")
        path, key = self._places[name]
        # The file is mapped anew for each tensor, so that pages already read leave the process's memory.
        with _open(path) as file:
            tensor = file.get_tensor(key)
        if tensor.dtype not in DTYPES.values():
            raise ValueError(f"{path}: {key} has dtype {tensor.dtype}; quantised weights are not supported")
        return tensor


def _usable_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device is {device!r}, which torch cannot use here: {reason}") from error


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or is not a safetensors file ({error})") from error


def _locate_tensors(checkpoint: Checkpoint) -> dict[str, tuple[Path, str]]:
    """By name without the base model's prefix, each tensor's file and its key there."""
    places: dict[str, tuple[Path, str]] = {}
    for path in _weight_files(checkpoint):
        with _open(path) as file:
            keys = file.keys()
        for key in keys:
            name = key.removeprefix("transformer.").removeprefix("model.")
            if name in places:
                raise ValueError(
                    f"{checkpoint.name} holds {name} twice: in {places[name][0].name} and {path.name}"
                )
            places[name] = (path, key)
    return places


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    if single := checkpoint.find("model.safetensors"):
        return [single]
    index = checkpoint.find("model.safetensors.index.json")
    if index is None:
        raise FileNotFoundError(
            f"{checkpoint.name} has neither model.safetensors nor model.safetensors.index.json "
            "(pickled .bin weights are never loaded)"
        )
    shards = read_settings(index).section("weight_map")
    for key, shard in shards.values.items():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", shard):
            raise shards.error(key, "the name of a .safetensors file in the checkpoint's own folder")
    return [checkpoint.require(shard) for shard in sorted(set(shards.values.values()))]
