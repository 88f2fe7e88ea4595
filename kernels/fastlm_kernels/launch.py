"""What the launchers share: the current GPU, and the shape of a launch over rows."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime import driver

# Read once, as Triton itself decides when a kernel is defined.
INTERPRETED: bool = triton.knobs.runtime.interpret

_NOTHING_TO_DO = contextlib.nullcontext()


class Card(NamedTuple):
    architecture: str
    processors: int
    warp_size: int
    shared_memory: int  # the most bytes that one program may have


# Few processors, so that small tests reach the kernels' loops over rows.
_INTERPRETER = Card("interpreter", processors=2, warp_size=32, shared_memory=0)


def on_device(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Makes the tensor's GPU the current one: Triton launches there, wherever the arguments lie."""
    if tensor.is_cuda and tensor.get_device() != torch.cuda.current_device():
        return torch.cuda.device(tensor.get_device())
    return _NOTHING_TO_DO


def card() -> Card:
    """The current device."""
    return _INTERPRETER if INTERPRETED else _card(driver.active.get_current_device())


def architecture() -> str:
    """The current device's, such as "sm_90" or "gfx942", or else "interpreter"."""
    return card().architecture


@functools.cache
def _card(device: int) -> Card:
    target = driver.active.get_current_target()
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    properties = driver.active.utils.get_device_properties(device)
    return Card(name, properties["multiprocessor_count"], target.warp_size, properties["max_shared_mem"])


def register_limit(registers: int) -> dict[str, int]:
    """The launch option that caps a thread's registers, which only NVIDIA's compiler takes."""
    return {"maxnreg": registers} if architecture().startswith("sm_") else {}


# Triton's own versions of these two also serve inside kernels, and cost microseconds on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def in_float32_range(value: float | Tensor) -> float | Tensor:
    """A float reaches a kernel as float32: this keeps a positive one from becoming 0 or infinity there."""
    if isinstance(value, Tensor):
        return value
    return float(min(max(value, 2.0**-149), 2.0**127) if value > 0 else value)


class Tile(NamedTuple):
    """What one program holds at a time."""

    rows: int
    columns: int
    threads: int

    @property
    def warps(self) -> int:
        """Tables count threads, because a warp has 32 of them on NVIDIA and 64 on AMD."""
        return max(self.threads // card().warp_size, 1)


def tile_for(width: int, table: tuple[Tile, ...]) -> Tile:
    """The first tile that holds a whole row, or else the last, over which the kernel must loop.

    A row narrower than its tile leaves room for more rows.
    """
    for tile in table:
        if width <= tile.columns:
            columns = max(next_power_of_2(width), 32)
            return Tile(tile.rows * tile.columns // columns, columns, tile.threads)
    return table[-1]
