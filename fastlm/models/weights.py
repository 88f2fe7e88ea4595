"""Reads and writes a Transformer's parameters as safetensors files in transformers' naming."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastlm.models.checkpoint import INDEX, WEIGHTS, Checkpoint, shard_names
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
        self._device = usable_device(device)
        self._source = checkpoint.name
        self.config = Config.from_dict(checkpoint.settings("config.json").values)
        self._places = _locate_tensors(checkpoint)
        self._unread = {name for name in self._places if not name.endswith(CONSTANTS)}
        self._head = self._find_head()
        self._dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or self._tensor(self._head).dtype

    def read(self, name: str, shape: torch.Size) -> Tensor:
        """The Transformer's parameter of this name, in memory of its own."""
        # The shape is only what config.json claims, so nothing is allocated until the file agrees.
        tensors = {}
        for source, blank in _parts(self.config, name, torch.empty(shape, device="meta"), self._head):
            tensors[source] = self._tensor(source)
            if (found := tensors[source].shape) != blank.shape:
                raise ValueError(
                    f"{self._source}: {source} has shape {list(found)}; "
                    f"config.json implies {list(blank.shape)}"
                )
        value = torch.empty(shape, dtype=self._dtype, device=self._device)
        for source, part in _parts(self.config, name, value, self._head):
            part.copy_(tensors.pop(source))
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
        (embedding,) = _names(self.config)["token_embedding"]
        if not self.config.tied:
            return HEAD
        if HEAD not in self._places:
            return embedding
        if embedding in self._places and not torch.equal(self._tensor(HEAD), self._tensor(embedding)):
            self.config = dataclasses.replace(self.config, tied=False)
        self._unread.discard(embedding)
        return HEAD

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


def write_weights(folder: Path, config: Config, parameters: Mapping[str, Tensor]) -> None:
    """A tied head is stored as the embedding alone."""
    head = _names(config)["token_embedding"][0] if config.tied else HEAD
    prefix = "transformer." if config.model_type == "gpt2" else "model."
    tensors = {
        key if key == HEAD else prefix + key: part.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, value in parameters.items()
        for key, part in _parts(config, name, value, head)
    }
    try:
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:  # a full disk, for one
        raise OSError(f"{folder / WEIGHTS} could not be written: {error}") from error


def _names(config: Config) -> Mapping[str, tuple[str, ...]]:
    return GPT2_NAMES if config.model_type == "gpt2" else LLAMA_NAMES


def _parts(config: Config, name: str, value: Tensor, head: str) -> Iterator[tuple[str, Tensor]]:
    """The checkpoint's tensors for one parameter, as views of it. `head` is the name of the head's weight."""
    names = _names(config)
    if name == "head.weight":
        keys = [head]
    elif name in names:
        keys = list(names[name])
    else:
        module, _, kind = name.rpartition(".")
        layer = re.findall(r"\d+", module)
        keys = [f"{key.format(*layer)}.{kind}" for key in names[re.sub(r"\d+", "{}", module)]]
    kv_rows = config.kv_heads * config.head_size
    parts = (
        value.split([len(value) - 2 * kv_rows, kv_rows, kv_rows])
        if len(keys) == 3
        else value.chunk(len(keys))
    )
    for key, part in zip(keys, parts, strict=True):
        # GPT-2's layers store their matrices as [in, out].
        yield key, part.t() if key.startswith("h.") else part


def usable_device(device: torch.device | str | None) -> torch.device:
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
    if single := checkpoint.find(WEIGHTS):
        return [single]
    index = checkpoint.find(INDEX)
    if index is None:
        raise FileNotFoundError(
            f"{checkpoint.name} has neither {WEIGHTS} nor {INDEX} (pickled .bin weights are never loaded)"
        )
    return [checkpoint.require(shard) for shard in shard_names(index)]
