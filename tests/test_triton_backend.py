"""The Triton back end says why it cannot run, and costs nothing where it cannot."""

import os
import subprocess
import sys

import pytest
import torch

from fastlm.backends import triton as backend
from fastlm.backends.contract import Declined
from fastlm.options import AttentionOptions


def test_triton_is_not_imported_without_a_gpu():
    program = "import sys, fastlm.backends as b; print(b.missing('triton'), 'triton' in sys.modules)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("TRITON_INTERPRET", None)
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "torch sees no GPU False\n"


@pytest.mark.parametrize(
    ("capability", "error", "reason"),
    [
        ((7, 5), None, "needs an Ampere GPU or a newer one, and this is a Test Card"),
        ((9, 0), ImportError("no module"), "cannot be imported (no module)"),
        ((9, 0), RuntimeError("no C compiler"), "cannot start its driver (no C compiler)"),
    ],
)
def test_missing_says_why(monkeypatch, capability, error, reason):
    def fail():
        raise error

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Test Card")
    monkeypatch.setattr(backend, "_architecture", fail)
    assert reason in backend.missing()


@pytest.mark.interpreted
def test_a_launcher_declines_through_the_back_end():
    q = torch.zeros(1, 1, 1, 513)
    with pytest.raises(Declined, match="head sizes up to 512"):
        backend.attention(q, q, q, torch.empty_like(q), None, AttentionOptions(1.0), None)
