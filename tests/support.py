"""What the tests of the operations share."""

import contextlib
from unittest import mock

import pytest
import torch

from fastlm import backends
from fastlm.bench import check
from fastlm.validation import CASES
from tests.triton_support.guards import GUARD, MARGIN

only = pytest.mark.only
not_cuda = only("reference", "cpu", "triton")
on_gpu = only("triton-gpu", "cuda-gpu")
# The interpreter and the emulator are too slow for large inputs.
at_full_speed = only("reference", "cpu", "triton-gpu", "cuda-gpu")
# Where tensors are on the CPU, their values are checked.
on_cpu = only("reference", "cpu", "triton-interpreted", "cuda-emulated")


def cases(operation):
    """Parametrises a test by the operation's table, each case on the back ends that are meant to serve it."""
    rows = [
        pytest.param(case, id=case.name.replace(" ", "-"), marks=only("reference", *case.backends))
        for case in CASES[operation]
    ]
    return pytest.mark.parametrize("case", rows)


def seeds(count, on_triton):
    """Parametrises a property test. Triton compiles or interprets each draw, so it gets the first few."""
    others = only("reference", "cpu", "cuda")
    rows = [pytest.param(seed, marks=[] if seed < on_triton else [others]) for seed in range(count)]
    return pytest.mark.parametrize("seed", rows)


def assert_values(actual, expected, tolerance=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(actual.shape)
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected, atol=tolerance, rtol=0, equal_nan=True
    )


@contextlib.contextmanager
def guarded_outputs():
    """Inside, every output and scratch tensor lies between guard values, which must be intact at the end."""
    memories = []

    def between_guards(allocate):
        def guarded(*arguments, **keywords):
            plain = allocate(*arguments, **keywords)
            count = plain.untyped_storage().nbytes() // plain.itemsize
            memory = torch.full((count + 2 * MARGIN,), GUARD).to(plain.dtype)
            memories.append(memory)
            # set_ shares memory without making a view, which autograd would treat differently.
            moved = torch.zeros(0, dtype=plain.dtype)
            return moved.set_(memory.untyped_storage(), MARGIN, plain.shape, plain.stride()).copy_(plain)

        return guarded

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (torch, "empty_like"),
            (torch.Tensor, "new_empty"),
            (torch.Tensor, "new_empty_strided"),
        ):
            stack.enter_context(mock.patch.object(owner, name, between_guards(getattr(owner, name))))
        yield
    for memory in memories:
        margins = torch.cat([memory[:MARGIN], memory[-MARGIN:]])
        assert (margins == torch.tensor(GUARD).to(memory.dtype)).all(), "a store fell outside an output"


@contextlib.contextmanager
def watch_kernels(force=False):
    """Collects the names of the CPU kernels that run inside. With `force`, small calls reach them too."""
    names = set()
    with check.watch_kernels() as served, backends.backend("cpu") if force else contextlib.nullcontext():
        yield names
    names.update(label.removeprefix("cpu.") for label in served)
