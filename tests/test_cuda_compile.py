"""What nvcc made of the CUDA kernels, read from the built module."""

import functools
import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest
from triton import knobs

import setup

pytestmark = pytest.mark.skipif(setup.find_nvcc() is None and not os.environ.get("CI"), reason="needs nvcc")
KERNELS = ("attention", "linear", "norm", "sampling", "softmax")


@functools.cache
def dump(option, architecture):
    """cuobjdump's text for each bfloat16 kernel, by its mangled name."""
    module = importlib.util.find_spec("fastlm._cuda")
    assert module, "nvcc is here, but fastlm._cuda was not built"
    tool = Path(knobs.nvidia.cuobjdump.path)
    command = [tool, option, "-arch", architecture, module.origin]
    text = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": str(tool.parent)})
    sections = re.split(r"Function :? ?(\w+)", text.stdout)[1:]
    return {
        name: body for name, body in zip(sections[::2], sections[1::2], strict=True) if "bfloat16" in name
    }


def variants(kernel, option, architecture):
    found = [body for name, body in dump(option, architecture).items() if f"{kernel}_kernel" in name]
    assert found, f"no {kernel} kernel was compiled for {architecture}"
    return found


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_nothing_spills(kernel, architecture):
    assert {
        re.search(r"STACK:(\d+)", usage)[1] for usage in variants(kernel, "-res-usage", architecture)
    } == {"0"}


@pytest.mark.parametrize("kernel", KERNELS)
def test_machine_code(kernel):
    for sass in variants(kernel, "-sass", "sm_90"):
        assert re.search(r"LDG\S*\.128", sass)
        assert ("HMMA" in sass) == (kernel in ("attention", "linear"))
        # The kernel may start before its inputs are ready, so no load may be moved above the wait.
        assert sass.index("ACQBULK") < re.search(r"\b(LDG|LD|STG|ST)\.E", sass).start()
