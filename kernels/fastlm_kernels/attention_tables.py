"""The tile shapes of the attention kernels, by card and head size, and the descriptors that load them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from triton import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from fastlm_kernels.attention_problem import Problem
from fastlm_kernels.launch import card, next_power_of_2


class Tiles(NamedTuple):
    own: int  # the rows that a program owns: keys in the "keys" kernel, queries in the others
    step: int  # the rows of the other kind that it takes at a time
    warps: int
    stages: int
    tma: bool = False
    registers: int | None = None  # a cap that lets one more program share the processor

    def launch_options(self) -> dict[str, int]:
        options = {"OWN": self.own, "STEP": self.step, "num_warps": self.warps, "num_stages": self.stages}
        return options if self.registers is None else options | {"maxnreg": self.registers}


class Row(NamedTuple):
    forward: Tiles
    queries: Tiles  # the gradient of q
    keys: Tiles  # the gradients of k and v


# By the widest head that the row serves, in half precision.
# Two small programs to a processor beat one large one: one multiplies while the other exponentiates.
HOPPER = {
    64: Row(Tiles(64, 64, 4, 2, True, 128), Tiles(64, 64, 4, 3, True), Tiles(64, 64, 4, 3, True)),
    128: Row(Tiles(64, 64, 4, 3, True), Tiles(64, 64, 4, 2, True), Tiles(64, 32, 4, 3, True)),
    256: Row(Tiles(128, 64, 8, 2, True), Tiles(128, 32, 8, 3, True), Tiles(64, 64, 8, 2, True)),
    512: Row(Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 1), Tiles(16, 32, 8, 1)),
}
# Three stages of a bias would leave no room for the second program.
HOPPER_WITH_BIAS = HOPPER | {128: HOPPER[128]._replace(forward=Tiles(128, 64, 8, 2, True, 128))}
AMPERE = {
    64: Row(Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3), Tiles(64, 16, 4, 3)),
    128: Row(Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 16, 4, 3)),
    256: Row(Tiles(64, 32, 4, 2), Tiles(32, 32, 8, 2), Tiles(32, 32, 8, 2)),
    512: Row(Tiles(32, 16, 8, 2), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}
BLACKWELL = AMPERE | {128: AMPERE[128]._replace(keys=Tiles(64, 32, 8, 3, True))}
TABLES = {"sm_90": HOPPER, "sm_100": BLACKWELL}
FLOAT32 = {
    64: Row(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1)),
    128: Row(Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1), Tiles(64, 32, 4, 1)),
    256: Row(Tiles(32, 16, 8, 2), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    512: Row(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}
SMALLEST = 16


def choose(kernel: str, problem: Problem) -> Tiles:
    """The table's tiles for one of Row's kernels, shrunk to the call and to the card's shared memory."""
    table = TABLES.get(card().architecture, AMPERE)
    if problem.q.data.element_size() == 4:
        table = FLOAT32
    elif table is HOPPER and problem.bias is not None:
        table = HOPPER_WITH_BIAS
    tiles: Tiles = getattr(table[max(problem.KEY_WIDTH.value, problem.VALUE_WIDTH.value, 64)], kernel)
    if kernel == "forward" and problem.queries <= tiles.own // 2:
        own = max(next_power_of_2(problem.queries), SMALLEST)
        tiles = Tiles(own, min(tiles.step, 64), 4, tiles.stages)
    if problem.dropout is not None:
        tiles = tiles._replace(registers=None)  # Philox needs them all
    while not _fits(kernel, problem, tiles) and (smaller := _shrink(tiles)):
        tiles = smaller
    return tiles


def require_fitting_head(problem: Problem, training: bool) -> None:
    in_tables = max(problem.KEY_WIDTH.value, problem.VALUE_WIDTH.value) <= max(HOPPER)
    if not (in_tables and _fits("keys" if training else "forward", problem, Tiles(SMALLEST, SMALLEST, 4, 1))):
        raise NotImplementedError("it serves head sizes up to 512, as far as shared memory allows")


def launch_fitting(kernel: str, problem: Problem, launch: Callable[[Tiles], None]) -> None:
    """Launches with the chosen tiles or, if the compiler takes more memory than estimated, smaller ones."""
    tiles = choose(kernel, problem)
    while True:
        try:
            return launch(tiles)
        except OutOfResources:
            if (smaller := _shrink(tiles)) is None:
                raise
            tiles = smaller


def _fits(kernel: str, problem: Problem, tiles: Tiles) -> bool:
    """By an estimate of the shared memory that the compiler will take."""
    size = problem.q.data.element_size()
    row_bytes = (problem.KEY_WIDTH.value + problem.VALUE_WIDTH.value) * size
    own_bytes = tiles.own * (problem.KEY_WIDTH.value * size if kernel == "forward" else row_bytes)
    score_bytes = sum(
        dense.data.element_size() for dense in (problem.mask, problem.bias) if dense is not None
    )
    # Ampere's products read their operands before they start, which frees one buffer.
    buffers = max(tiles.stages - card().architecture.startswith("sm_8"), 1)
    staged = buffers * tiles.step * (row_bytes + tiles.own * score_bytes)
    limit = card().shared_memory
    return not limit or own_bytes + staged + 2048 <= limit


def _shrink(tiles: Tiles) -> Tiles | None:
    if tiles.step > 64:
        return tiles._replace(step=tiles.step // 2)
    if tiles.stages > 2:
        return tiles._replace(stages=2)
    if tiles.step > SMALLEST:
        return tiles._replace(step=tiles.step // 2)
    if tiles.stages > 1:
        return tiles._replace(stages=1)
    return tiles._replace(own=tiles.own // 2) if tiles.own > SMALLEST else None


def describe_for_tma(kernel: str, problem: Problem, tiles: Tiles) -> tuple[TensorDescriptor | None, ...]:
    """What lets the tensor memory accelerator load the two tensors that a kernel steps through, if it can."""
    views = (problem.q, problem.grad_out) if kernel == "keys" else (problem.k, problem.v)
    tensors = [view.data for view in views if view is not None]
    if not (tiles.tma and problem.paging is None and all(map(_suits_tma, tensors))):
        return None, None
    widths = (problem.KEY_WIDTH.value, problem.VALUE_WIDTH.value)
    return tuple(
        TensorDescriptor(tensor, tensor.shape, tensor.stride(), [1, 1, tiles.step, width])
        for tensor, width in zip(tensors, widths, strict=True)
    )


def _suits_tma(tensor: Tensor) -> bool:
    aligned = all(stride > 0 and stride * tensor.element_size() % 16 == 0 for stride in tensor.stride()[:3])
    return aligned and tensor.stride(3) == 1 and tensor.data_ptr() % 16 == 0 and tensor.shape[2] > 0
