"""Markers, and the `target` fixture: each place where a kernel can run."""

import collections
import contextlib
import dataclasses
import os
from unittest import mock

import pytest
import torch

from fastlm import backends
from fastlm.backends import cpu
from fastlm.backends.contract import Kernels
from fastlm.validation import Trial, poisoned_outputs

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
KERNELS = [name for name in vars(Kernels) if not name.startswith("_") and name not in ("missing", "describe")]
MARKERS = (
    "gpu: needs a real GPU",
    "interpreted: runs in Triton's interpreter, so only with TRITON_INTERPRET=1",
    "emulated: runs the CUDA source on the CPU",
    "compiled: runs Triton's compiler with a stand-in driver",
    "hub: downloads a model",
    "slow: left out of `make test`",
    "only(*names): the back ends or targets, by the start of their names, that the test is for",
)

# By name: the back end, its tensors' device and the marker.
TARGETS = {
    "reference": ("reference", "cpu", None),
    # Without the extension these tests have to fail, not vanish.
    **{f"cpu-{name}": ("cpu", "cpu", None) for name in cpu.instruction_sets() or ["baseline"]},
    "triton-interpreted": ("triton", "cpu", "interpreted"),
    "cuda-emulated": ("cuda", "cpu", "emulated"),
    "triton-gpu": ("triton", "cuda", "gpu"),
    "cuda-gpu": ("cuda", "cuda", "gpu"),
}


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    config.addinivalue_line("filterwarnings", "ignore:.*deterministic.*:UserWarning")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(min(2, torch.get_num_threads()))
    if INTERPRETING:
        from tests.triton_support.interpreter import repair

        repair()


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        (kept if _belongs_here(item) else dropped).append(item)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
            item.add_marker(pytest.mark.skip(reason="downloads a model"))
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def _belongs_here(item):
    if bool(item.get_closest_marker("interpreted")) != INTERPRETING:
        return False
    return all(item.callspec.params["target"].startswith(marker.args) for marker in item.iter_markers("only"))


@dataclasses.dataclass
class Target:
    name: str
    backend: str
    device: str
    calls: collections.Counter  # the kernels that ran to their end

    @property
    def differentiates(self):
        return self.backend != "cuda"

    def trial(self, dtype=torch.float32):
        return Trial(self.backend, self.device, dtype)

    def random_trial(self, seed):
        """Successive seeds take the dtypes in turn."""
        return Trial(self.backend, self.device, backends.KERNEL_DTYPES[seed % 3], seed)

    def ran(self, *kernels):
        """Whether exactly these kernels ran; the reference runs none."""
        return set(self.calls) == (set() if self.backend == "reference" else set(kernels))

    def ran_both_passes(self, kernel):
        return self.ran(kernel, f"{kernel}_backward") if self.differentiates else self.ran(kernel)


def _counted(kernel, name, calls):
    def run(*arguments):
        result = kernel(*arguments)
        calls[name] += 1
        return result

    return run


@pytest.fixture(
    params=[
        pytest.param(name, marks=[getattr(pytest.mark, marker)] if marker else [])
        for name, (_, _, marker) in TARGETS.items()
    ]
)
def target(request):
    """Forces the target's back end, so that a call which it declines raises, and poisons new tensors."""
    name = request.param
    backend, device, marker = TARGETS[name]
    calls = collections.Counter()
    with contextlib.ExitStack() as stack:
        if backend == "cpu":
            stack.enter_context(cpu.instruction_set(name.removeprefix("cpu-")))
        if marker == "emulated":
            from tests.emulator import emulated_cuda

            stack.enter_context(emulated_cuda())
        if marker == "interpreted":
            from tests.support import guarded_outputs

            stack.enter_context(guarded_outputs())
        stack.enter_context(backends.backend(backend))
        stack.enter_context(poisoned_outputs())
        for kernel in KERNELS if backend != "reference" else ():
            module = backends.load(backend)
            if function := getattr(module, kernel, None):
                stack.enter_context(mock.patch.object(module, kernel, _counted(function, kernel, calls)))
        yield Target(name, backend, device, calls)
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


@pytest.fixture(params=backends.KERNEL_DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture
def x():
    """The input of the functions in operations.py."""
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
