"""Builds csrc/cuda/ for the CPU, over the fibers of this folder, and puts it in the CUDA back end's place.

Where AddressSanitizer is preloaded (`make test-cuda`), the kernels are built with it and UBSan.
"""

import contextlib
import functools
import importlib.util
import os
from pathlib import Path
from unittest import mock

import filelock
import pytest

import setup
from fastlm import backends

HERE = Path(__file__).parent
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]


def cuda_headers():
    """NVIDIA's own half and bfloat16 headers are used, from the toolkit."""
    nvcc = setup.find_nvcc()
    homes = [Path(nvcc).resolve().parents[1]] if nvcc else []
    for home in [*homes, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]:
        if (home / "include/cuda_bf16.h").exists():
            return home / "include"
    if os.environ.get("CI"):
        pytest.fail("the emulator needs the CUDA toolkit's headers")
    pytest.skip("the emulator needs the CUDA toolkit's headers")


def build(name, objects, link):
    """One process builds at a time, and the compiler runs without the preloaded sanitizer."""
    (setup.ROOT / "build").mkdir(exist_ok=True)
    with filelock.FileLock(setup.ROOT / "build" / f"{name}.lock"), mock.patch.dict(os.environ, LD_PRELOAD=""):
        return setup.build_with_ninja(name, objects, link)


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compile_and_link(name, kernels, link_flags, others=None):
    """Builds kernel sources against the emulator, in build/, and returns the path of what was linked."""
    common = [*setup.CXX, f"-I{HERE}", *setup.CXX_FLAGS, "-isystem", str(cuda_headers())]
    checked = [*common, "-O1", "-fno-strict-aliasing", "-Wno-unknown-pragmas", "-Wno-attributes", "-xc++"]
    checked += SANITIZERS if SANITIZED else []
    objects = {f"{source.stem}.o": (source, checked) for source in kernels} | (others or {})
    objects["fibers.o"] = (HERE / "fibers.cpp", [*common, "-U_FORTIFY_SOURCE", "-fcf-protection=none"])
    link = [*setup.CXX, *link_flags, *(SANITIZERS if SANITIZED else [])]
    return build(f"{name}.sanitized" if SANITIZED else name, objects, link)


@functools.cache
def extension():
    folder = setup.CSRC / "cuda"
    kernels = sorted(set(folder.glob("*.cu")) - {folder / "platform.cu"})
    binding = {"module.o": (folder / "module.cpp", [*setup.binding_command(), "-O0"])}
    return load("emulated._cuda", compile_and_link("emulated", kernels, ["-shared"], binding))


@contextlib.contextmanager
def emulated_cuda():
    """Inside, the CUDA kernels come first for CPU tensors, and the reference serves what they decline."""
    kernels = {name: getattr(extension(), name) for name in extension().KERNELS}
    stand_ins = {"DEVICE_TYPES": ("cpu",), "missing": lambda: None, "extension": extension(), **kernels}
    try:
        with (
            mock.patch.multiple(backends.load("cuda"), create=True, **stand_ins),
            mock.patch.dict(backends.PREFERENCE, cpu=("cuda",)),
        ):
            backends.forget_availability()
            yield
    finally:
        backends.forget_availability()
