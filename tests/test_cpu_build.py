"""The CPU extension runs on an old CPU, and FASTLM_ISA caps the instruction set."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastlm.backends import cpu

# Narrowest first, each with what gives away an instruction that the sets before it lack.
SIGNS = {
    "baseline": "",
    "avx2": r"^v|^popcnt",
    "avx512": r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)",
    "avx512_bf16": r"^v\w*bf16",
    "amx": r"%tmm|tilecfg|tilerelease",
}
SETS = list(SIGNS)


def functions(library):
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", library], text=True)
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", listing, flags=re.MULTILINE):
        yield name, "\n".join(re.findall(r":\t([^<#\n]*)", body))


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86 objdump")
def test_wide_instructions_stay_in_their_own_namespace():
    """Were a template shared between sets, the linker could keep its widest copy for all of them."""
    found = set()
    for name, code in functions(cpu.extension.__file__):
        needed = next(isa for isa in reversed(SETS) if re.search(SIGNS[isa], code, flags=re.MULTILINE))
        # objdump leaves some of clang's names mangled.
        owner = re.search(rf"(?:fastlm::cpu::|6fastlm3cpu\d+)({'|'.join(reversed(SETS))})", name)
        assert SETS.index(needed) <= SETS.index(owner[1] if owner else "baseline"), f"{name} needs {needed}"
        found.add(needed)
    assert found == set(SETS)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or sys.platform != "linux", reason="reads x86 Linux's flags"
)
def test_the_sets_are_those_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx2": "avx2", "avx512": "avx512vl", "avx512_bf16": "avx512_bf16", "amx": "amx_bf16"}
    expected = {"baseline", *(isa for isa, flag in needs.items() if flag in flags)}
    assert set(cpu.extension.INSTRUCTION_SETS) == expected


def started_with(cap):
    script = "from fastlm.backends import cpu; print(cpu.describe().split()[0], *cpu.instruction_sets())"
    environment = {**os.environ, "FASTLM_ISA": cap}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)


def test_the_environment_caps_the_set():
    assert started_with("baseline").stdout.split() == ["baseline", "baseline"]


def test_an_unknown_cap_is_refused():
    assert "FASTLM_ISA is 'sse9'; expected one of" in started_with("sse9").stderr


def test_switching_sets_is_undone_even_by_an_error():
    before = cpu.describe()
    with pytest.raises(KeyError), cpu.instruction_set("baseline"):
        assert cpu.describe().startswith("baseline")
        raise KeyError
    assert cpu.describe() == before
    with pytest.raises(ValueError, match="instruction set is 'sse9'"), cpu.instruction_set("sse9"):
        pass
