"""The emulator finds the faults that it exists to find."""

import subprocess

import pytest

from tests import emulator

pytestmark = pytest.mark.emulated
needs_sanitizers = pytest.mark.skipif(not emulator.SANITIZED, reason="`make test-cuda` runs this")


@pytest.fixture(scope="module")
def program():
    return emulator.compile_and_link("emulator_faults", [emulator.HERE / "faults.cu"], [])


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", "right"),
        ("no_barrier", "wrong result"),
        ("early_return", "others never reach"),
        ("no_await", "never called await_inputs"),
        pytest.param("global_overrun", "heap-buffer-overflow", marks=needs_sanitizers),
        pytest.param("shared_overrun", "heap-buffer-overflow", marks=needs_sanitizers),
        pytest.param("misaligned", "misaligned address", marks=needs_sanitizers),
    ],
)
def test_planted_fault_is_reported(program, fault, report):
    result = subprocess.run([program, fault], capture_output=True, text=True, check=False)
    assert report in result.stderr
    assert (result.returncode == 0) == (fault == "none")
