"""What `make test-install` checks, run by the Python of a new environment that holds no test tool."""

import importlib.resources
import re
import sys
from pathlib import Path

import torch

import fastlm

assert Path(fastlm.__file__).is_relative_to(sys.prefix), f"fastlm came from {fastlm.__file__}"
for package in ("fastlm", "fastlm_kernels"):
    assert (importlib.resources.files(package) / "py.typed").is_file(), f"{package} has no py.typed"


def threads():
    return set(Path("/proc/self/task").iterdir())


torch.set_num_threads(3)
q = torch.randn(1, 8, 512, 64).tanh()
torchs_threads = threads()
with fastlm.backend("cpu"):
    out = fastlm.attention(q, q, q)
assert threads() == torchs_threads, "the kernels started threads of their own"
torch.testing.assert_close(out, torch.softmax(q @ q.mT / 8, -1) @ q)
libraries = set(re.findall(r"/\S*/lib[gi]?omp\S*", Path("/proc/self/maps").read_text()))
assert len(libraries) == 1, f"the OpenMP libraries are {libraries}"

generator = fastlm.Generator.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
answer = generator.chat([{"role": "user", "content": "What is the capital of France?"}], max_new_tokens=12)
assert "Paris" in answer.text, answer
print(f"torch {torch.__version__}: {answer.text}")
