"""The CPU back end: the SIMD kernels of csrc/cpu/, on the best instruction set that the machine has."""

import contextlib
import functools
import importlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastlm.options import AttentionOptions

DEVICE_TYPES = ("cpu",)

# Best first. FASTLM_ISA names the best that may be used.
_KNOWN_SETS = ("amx", "avx512_bf16", "avx512", "avx2", "baseline")
# Those on which 12-bit weights were measured to decode faster than bfloat16. All can read them.
_CODING_SETS = ("avx512_bf16",)
_CAP = os.environ.get("FASTLM_ISA") or _KNOWN_SETS[0]
if _CAP not in _KNOWN_SETS:
    raise ValueError(f"FASTLM_ISA is {_CAP!r}; expected one of {', '.join(_KNOWN_SETS)}")


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine can run and FASTLM_ISA allows, the best first."""
    allowed = _KNOWN_SETS[_KNOWN_SETS.index(_CAP) :]
    return tuple(name for name in allowed if extension and name in extension.INSTRUCTION_SETS)


try:
    extension: Any = importlib.import_module("fastlm._cpu")
except ImportError as error:
    extension = None
    _import_error = str(error)
else:
    extension.set_instruction_set(instruction_sets()[0])
    # These already have the contract's signatures.
    cache_append = extension.cache_append
    append_and_attend = extension.append_and_attend
    norm = extension.norm
    norm_backward = extension.norm_backward
    softmax = extension.softmax
    softmax_backward = extension.softmax_backward
    softmax_columns = extension.softmax_columns
    cross_entropy = extension.cross_entropy
    cross_entropy_backward = extension.cross_entropy_backward
    sample = extension.sample
    sampling_probs = extension.sampling_probs
    rotary = extension.rotary
    gated_activation = extension.gated_activation
    gated_activation_backward = extension.gated_activation_backward
    transposed_copy = extension.transposed_copy
    matmul = extension.matmul
    packed_linear = extension.packed_linear
    packed_rows = extension.packed_rows


def missing() -> str | None:
    return None if extension else f"its extension module did not load ({_import_error})"


def describe() -> str:
    threads = torch.get_num_threads()
    return f"{extension.get_instruction_set()} on {threads} thread{'s' if threads > 1 else ''}"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    options: AttentionOptions,
    saved: list[Any] | None,
) -> None:
    stats = None
    if saved is not None:
        stats = q.new_empty((*q.shape[:3], 2), dtype=torch.float32)
        saved.append(stats)
    extension.attention(q, k, v, out, lse, options, stats)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    grads: tuple[Tensor, Tensor, Tensor, Tensor | None],
    delta: Tensor,
    options: AttentionOptions,
    saved: list[Any],
) -> None:
    extension.attention_backward(q, k, v, out, grad_out, grad_lse, *grads, delta, options, *saved)


@contextlib.contextmanager
def instruction_set(name: str) -> Iterator[None]:
    """Runs the kernels on one of `instruction_sets()`, in every thread of the process."""
    if name not in instruction_sets():
        raise ValueError(f"instruction set is {name!r}; expected one of {', '.join(instruction_sets())}")
    previous = extension.get_instruction_set()
    extension.set_instruction_set(name)
    try:
        yield
    finally:
        extension.set_instruction_set(previous)


class _HugePages:
    """Cuts tensors from slabs of huge pages, which a single weight is often too small to get for itself.

    Decoding streams every weight for each token, and on small pages that stalls on address translation.
    A slab's untouched part takes no memory, and the slab goes when its last tensor does.
    """

    SLAB_BYTES = 32 << 20
    ALIGNMENT = 128

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slab: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        size = -(-elements * dtype.itemsize // self.ALIGNMENT) * self.ALIGNMENT
        with self._lock:
            slab = self._slab() if self._slab else None
            if slab is None or self._used + size > len(slab):
                extension.trim_heap()  # the unpacked weights leave holes there, up to half their size in all
                slab = mmap.mmap(-1, max(size, self.SLAB_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._slab = weakref.ref(slab)
                self._used = 0
            offset = self._used
            self._used += size
        return torch.frombuffer(slab, dtype=dtype, count=elements, offset=offset)


_huge_pages = _HugePages()


def pack_weight(weight: Tensor, gated: bool) -> Tensor:
    """In the fewest bytes that lose nothing, where reading fewer is worth the work of restoring them."""
    if weight.dtype == torch.float32 and not weight.view(torch.int32).short().any():
        weight = weight.bfloat16()
    allocate = functools.partial(_huge_pages.empty, dtype=weight.dtype)
    if weight.dtype != torch.bfloat16 or extension.get_instruction_set() not in _CODING_SETS:
        return extension.pack_weight(weight, gated, allocate)
    plain = extension.pack_weight(weight, gated, weight.new_empty)
    coded = extension.code_weight(plain, allocate)
    return allocate(len(plain)).copy_(plain) if coded is None else coded
