"""Runs Triton's compiler with no GPU: launchers take meta tensors, and compile what a real card would get.

Example:
    with compile_for("sm_90") as launches:
        softmax(x, out, 1.0, False)
    assert launches[0].spills == 0
"""

import contextlib
import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager


class Card(NamedTuple):
    target: GPUTarget
    shared_memory: int  # the most bytes that one program may have
    processors: int


CARDS = {
    "sm_80": Card(GPUTarget("cuda", 80, 32), 163 * 1024, 108),
    "sm_86": Card(GPUTarget("cuda", 86, 32), 99 * 1024, 82),
    "sm_90": Card(GPUTarget("cuda", 90, 32), 227 * 1024, 132),
    "sm_100": Card(GPUTarget("cuda", 100, 32), 227 * 1024, 148),
    "gfx942": Card(GPUTarget("hip", "gfx942", 64), 64 * 1024, 304),
}
GRID_LIMITS = (2**31 - 1, 65535, 65535)
MAX_THREADS = 1024


@dataclass
class Launch:
    """One launch of a compiled kernel. The figures that need a disassembler are found when first read."""

    metadata: tuple
    grid: tuple[int, int, int]

    @property
    def name(self):
        return self.metadata.name

    @property
    def shared(self):
        """Bytes of shared memory."""
        return self.metadata.shared

    @property
    def registers(self):
        """Registers of one thread."""
        return self._figure(nvidia=r"REG:(\d+)", amd=r"\.vgpr_count:\s+(\d+)")

    @property
    def spills(self):
        """Bytes of one thread's stack, where registers spill to."""
        return self._figure(nvidia=r"STACK:(\d+)", amd=r"\.private_segment_fixed_size:\s+(\d+)")

    @functools.cached_property
    def sass(self):
        """The machine code: SASS on NVIDIA, GCN assembly on AMD."""
        return self._dump("-sass") if self._is_nvidia else self.stage("amdgcn").read_text()

    @property
    def loads_128_bits(self):
        """Whether global memory is read 16 bytes a thread, or by the tensor memory accelerator."""
        if self._is_nvidia:
            wide_load = r"ld\.global\S*\.(v[48]\.b32|v[24]\.b64)|cp\.async\.(cg|bulk)"
            return bool(re.search(wide_load, self.stage("ptx").read_text()))
        return "load_dwordx4" in self.sass

    def stage(self, suffix):
        """The file that a stage of the compiler wrote, such as "ttgir", "ptx" or "cubin"."""
        return Path(get_cache_manager(self.metadata.hash).get_file(f"{self.name}.{suffix}"))

    @property
    def _is_nvidia(self):
        return self.metadata.target.backend == "cuda"

    @functools.cached_property
    def _usage(self):
        return self._dump("-res-usage")

    def _figure(self, nvidia, amd):
        match = re.search(nvidia, self._usage) if self._is_nvidia else re.search(amd, self.sass)
        return int(match[1])

    def _dump(self, option):
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, option, self.stage("cubin")], text=True)


class _StandInDriver:
    """As much of a driver, and of its `utils`, as a launch touches."""

    def __init__(self, architecture):
        self.card = CARDS[architecture]
        # Triton caches kernels and limits by device number: each card has its own, far from any real one.
        self.device = 1000 + list(CARDS).index(architecture)
        self.launches = []
        self.utils = self

    def get_current_target(self):
        return self.card.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.card.shared_memory, "multiprocessor_count": self.card.processors}

    def load_binary(self, name, binary, shared, device):
        # With no module, Triton has nothing to unload once this driver is gone.
        module = function = registers = spills = None
        return module, function, registers, spills, MAX_THREADS

    @staticmethod
    def launcher_cls(source, metadata):
        def launch(*arguments):
            grid = arguments[:3]
            if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=True)):
                raise RuntimeError(f"{metadata.name} has the grid {grid}; the limits are {GRID_LIMITS}")
            driver.active.launches.append(Launch(metadata, grid))

        return launch


@contextlib.contextmanager
def compile_for(architecture):
    """Yields a list that gains a Launch for each kernel launched inside. No kernel runs.

    As on the card itself, a launch raises if it needs too much shared memory, too many threads or too large
    a grid.
    """
    previous = driver._active  # `driver.active` would look for a GPU
    stand_in = _StandInDriver(architecture)
    driver.set_active(stand_in)
    try:
        yield stand_in.launches
    finally:
        driver.set_active(previous)
