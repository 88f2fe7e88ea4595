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
    found = [
        body for name, body in dump(option, architecture).items() if re.search(rf"\d{kernel}_kernel", name)
    ]
    assert found, f"no {kernel} kernel was compiled for {architecture}"
    return found


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_nothing_spills(kernel, architecture):
    assert {
        re.search(r"STACK:(\d+)", usage)[1] for usage in variants(kernel, "-res-usage", architecture)
    } == {"0"}


@pytest.mark.parametrize("kernel", KERNELS)
def test_machine_code(kernel):
    for sass in variants(kernel, "-sass", "sm_90a"):
        assert re.search(r"LDG\S*\.128", sass)
        assert ("HMMA" in sass) == (kernel in ("attention", "linear"))
        # The kernel may start before its inputs are ready, so no load may be moved above the wait.
        assert sass.index("ACQBULK") < re.search(r"\b(LDG|LD|STG|ST)\.E", sass).start()


def test_tiled_attention_overlaps_its_products():
    for sass in variants("tiled_attention", "-sass", "sm_90a"):
        assert "HGMMA" in sass and "UTMALDG" in sass
        # ptxas may make every product wait for the last, and then no wait leaves one running.
        assert re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1", sass)


def test_tiled_attention_keeps_wide_heads_in_registers():
    """Narrow ones run a third warpgroup, which leaves the feeder 32 registers and a little stack."""
    (usage,) = (
        body for name, body in dump("-res-usage", "sm_90a").items() if re.search("tiled.*Li128E", name)
    )
    assert "STACK:0 " in usage
