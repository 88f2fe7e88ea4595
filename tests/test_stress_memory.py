"""A request too large for the memory is refused at once, and the process carries on."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fastlm
from fastlm.generation import memory
from fastlm.generation.tokenizer import Tokenizer
from fastlm.models.settings import MAX_SIZE
from fastlm.ops.linear import pack
from tests.tiny_models import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

HEADROOM = 1 << 30
OUT_OF_MEMORY = "can't allocate memory|Cannot allocate memory"


def vast(*shape, dtype=torch.float32):
    return torch.ones(shape[-1], dtype=dtype).expand(shape)


def refuse_under_a_cap():
    torch.set_num_threads(1)  # each further thread would take address space of its own
    model, endless = tiny_model(), tiny_model(max_position_embeddings=MAX_SIZE)
    text = "the fox " * 10**7
    pages_in_use = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages_in_use * resource.getpagesize() + HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    generator = fastlm.Generator(model, Tokenizer(tiny_tokenizer(), {}, CHAT_TEMPLATE))
    expected = generator.generate("the", max_new_tokens=3)
    rows, heads, ids = vast(1 << 26, 64), vast(1, 1, 1 << 26, 64), vast(1 << 20, 256, dtype=torch.int64)
    cache = fastlm.KVCache(endless)
    tokens_in_the_cap = cap // 1024
    requests = [
        (OUT_OF_MEMORY, lambda: fastlm.attention(heads, heads, heads)),
        (OUT_OF_MEMORY, lambda: fastlm.rms_norm(rows)),
        (OUT_OF_MEMORY, lambda: fastlm.softmax(rows)),
        (OUT_OF_MEMORY, lambda: fastlm.sampling_probs(rows)),
        (OUT_OF_MEMORY, lambda: fastlm.gated_activation(rows, rows)),
        (OUT_OF_MEMORY, lambda: fastlm.linear(rows[:1000], rows)),
        (OUT_OF_MEMORY, lambda: pack(rows)),
        (OUT_OF_MEMORY, lambda: model(ids[: 1 << 15])),
        (OUT_OF_MEMORY, lambda: cache.extend([tokens_in_the_cap])),
        ("budget", lambda: fastlm.Generator(endless).stream([5], max_new_tokens=tokens_in_the_cap)),
        ("expected token ids", lambda: generator.generate(range(10**12))),
        ("context is", lambda: generator.generate(text)),
        ("context is", lambda: generator.score("the", [text])),
        ("context is", lambda: generator.chat([{"role": "user", "content": text}])),
    ]
    for index, (message, request) in enumerate(requests):
        start = time.process_time()
        with pytest.raises((RuntimeError, ValueError), match=message):
            request()
        assert time.process_time() - start < 2, f"request {index} was slow to fail"
    assert generator.generate("the", max_new_tokens=3) == expected
    model_logits = endless(ids[:1, :3], cache=cache).logits
    torch.testing.assert_close(model_logits, endless(ids[:1, :3]).logits, rtol=0, atol=1e-3)


def test_a_request_beyond_the_memory_is_refused():
    script = f"import {__name__} as module; module.refuse_under_a_cap()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], timeout=120, check=True)


@pytest.mark.parametrize(
    ("own_groups", "limits"),
    [
        ("0::/pod/box\n", {"pod/memory.max": "5000\n", "pod/box/memory.max": "max\n"}),
        ("3:cpu,cpuacct:/box\n2:memory:/not/mounted\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, own_groups, limits):
    for name, text in (limits | {"own": own_groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "ALL_GROUPS", tmp_path)
    assert memory.allowed_memory() == 5000
