"""The whole Generator on each back end's kernels, against the reference, and its CUDA graphs."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import fastlm
from fastlm import Generator, backends
from fastlm.backends.contract import Declined
from fastlm.generation import engine
from fastlm.generation.queues import Queue
from fastlm.generation.step import DecodeStep
from fastlm.models import layers, transformer
from tests.tiny_models import CONFIGS, RunAheadQueue, greedy, prompts_of, tiny_model

KERNELS = ("attention", "cache_append", "append_and_attend", "norm", "linear", "packed_linear", "sample")
OPTIONS = {
    "max_new_tokens": 3,
    "temperature": [0, 0.9, 0],
    "top_p": 0.9,
    "repetition_penalty": [1.3, 1, 1],
    "seed": 1,
    "ignore_eos": True,
}
STEPS = 8  # a warm-up and three tokens for the short prompts, and again for the long one
# Between them: both norms, both kinds of position, biases, grouped heads, a window and a gate.
MODELS = {"gpt2": {}, "qwen3": {"use_sliding_window": True, "max_window_layers": 1}}


@pytest.fixture(params=MODELS)
def model(request):
    return tiny_model(request.param, **MODELS[request.param])


def generate(model):
    """Two prompts share a padded pass, and the third is read in chunks and then crosses into another page."""
    return Generator(model).generate(prompts_of(15, 22, 63), **OPTIONS)


def reference(model):
    with fastlm.backend("reference"):
        return generate(model)


def kernels_behind_the_reference_tokens(model, backend, choice, device="cpu"):
    """Generates as a GPU does, inside the context `choice`, and counts the kernels of `backend` that ran."""
    expected = reference(model)
    calls = Counter()

    def counted(name, kernel):
        def run(*arguments):
            kernel(*arguments)
            calls[name] += 1

        return run

    with choice, pytest.MonkeyPatch.context() as patch:
        module = backends.load(backend)
        for name in KERNELS:
            if hasattr(module, name):
                patch.setattr(module, name, counted(name, getattr(module, name)))
        if device == "cpu":
            patch.setattr(engine, "queue_for", RunAheadQueue)
        assert generate(model.to(device)) == expected
    return calls


def test_cpu_kernels(model):
    calls = kernels_behind_the_reference_tokens(model, "cpu", fastlm.backend("cpu"))
    assert calls["sample"] == STEPS
    assert calls["append_and_attend"] >= STEPS * 2
    assert calls["packed_linear"] >= STEPS * 9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_results_do_not_depend_on_the_batch_or_the_chunking(dtype):
    model = tiny_model("mistral", sliding_window=100).to(dtype)
    prompts = prompts_of(150, 3, 80, 81)
    options = {"max_new_tokens": 24, "temperature": 1.5, "ignore_eos": True}
    with fastlm.backend("cpu"):
        generator = Generator(model, reuse_prefixes=False)
        together = generator.generate(prompts, seed=0, **options)
        generator._engine.queue.prefill_tokens = 13
        assert [generator.generate(each, seed=i, **options) for i, each in enumerate(prompts)] == together


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_replayed_cpu_step_gives_the_same_tokens_without_running_the_model(family, dtype, monkeypatch):
    generator = Generator(tiny_model(family).to(dtype), speculate=False, reuse_prefixes=False)
    options = {
        "max_new_tokens": 12,
        "temperature": 1.5,
        "repetition_penalty": 1.2,
        "seed": 1,
        "ignore_eos": True,
    }
    prompts = prompts_of(9, 60, 30)
    with monkeypatch.context() as patch:
        patch.setattr(Queue, "capture", lambda queue, step, back_ends: step)
        expected = Generator(tiny_model(family).to(dtype)).generate(prompts, **options)
    generator.generate(prompts_of(70, 2, 5), **options | {"temperature": 0.5, "seed": 2})
    monkeypatch.setattr(fastlm.Transformer, "hidden_states", None)
    assert generator.generate(prompts, **options) == expected


def test_a_cpu_step_that_needs_the_reference_is_not_replayed(monkeypatch):
    def decline(*_):
        raise Declined("not today")

    model = tiny_model()
    (prompt,) = prompts_of(60)
    expected = greedy(model, prompt, 12)
    for kernel in ("append_and_attend", "attention"):
        monkeypatch.setattr(backends.load("cpu"), kernel, decline)
    generator = Generator(model)
    assert generator.generate(prompt, max_new_tokens=12, ignore_eos=True).token_ids == expected
    monkeypatch.setattr(fastlm.Transformer, "hidden_states", None)
    with pytest.raises(TypeError, match="not callable"):
        generator.generate(prompt, max_new_tokens=12)


@pytest.mark.interpreted
def test_interpreted_triton_kernels(model):
    calls = kernels_behind_the_reference_tokens(model, "triton", fastlm.backend("triton"))
    assert calls["sample"] == STEPS
    assert calls["attention"] == calls["cache_append"] >= STEPS * 2
    assert calls["norm"] >= STEPS * 5


@pytest.mark.emulated
def test_emulated_cuda_kernels(model):
    from tests.emulator import emulated_cuda

    calls = kernels_behind_the_reference_tokens(model, "cuda", emulated_cuda())
    assert calls["sample"] == STEPS
    assert calls["append_and_attend"] >= STEPS * 2
    assert calls["linear"] >= STEPS * 9


def test_a_layers_decode_step_is_five_operations_with_only_views_between(monkeypatch):
    generator = Generator(tiny_model("llama3"))
    generator.generate([[5], [6]], max_new_tokens=1)
    (captured,) = generator._engine.decoder.steps.values()
    operations = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                operations.append(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    def record(owner, name):
        function = getattr(owner, name)

        def run(*arguments, **keywords):
            operations.append(name)
            with _disable_current_modes():
                return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, run)

    record(transformer, "embedding")
    record(layers, "fused_linear")
    record(fastlm, "paged_attention")
    record(fastlm.generation.step, "sample_unchecked")
    with torch.no_grad(), Recorder():
        captured.step.run()
    layer = ["fused_linear", "paged_attention", "fused_linear", "fused_linear", "fused_linear"]
    assert operations == ["embedding", *layer, *layer, "fused_linear", "sample_unchecked", "clamp", "add_"]


@pytest.mark.gpu
def test_triton_kernels_on_the_gpu(model):
    calls = kernels_behind_the_reference_tokens(model, "triton", fastlm.backend("triton"), "cuda")
    assert calls["sample"] == 2, "the warm-up and the capture"
    assert calls["attention"] >= 2 * 2


@pytest.mark.gpu
def test_cuda_kernels_on_the_gpu(model):
    if reason := backends.missing("cuda"):
        pytest.skip(reason)
    calls = kernels_behind_the_reference_tokens(model, "cuda", contextlib.nullcontext(), "cuda")
    assert calls["sample"] == 2, "the warm-up and the capture"
    assert calls["append_and_attend"] >= 2 * 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("batch", [1, 19])
def test_half_precision_on_the_gpu_picks_the_best_token_up_to_rounding(family, dtype, batch):
    model = tiny_model(family).to(dtype)
    exact = copy.deepcopy(model).double()
    prompts = prompts_of(*range(50, 50 + batch))
    completions = Generator(copy.deepcopy(model).cuda()).generate(prompts, max_new_tokens=24, ignore_eos=True)
    for prompt, completion in zip(prompts[::6], completions[::6], strict=True):
        ids = torch.tensor([prompt + completion.token_ids])
        with torch.no_grad(), fastlm.backend("reference"):
            logits, rounded = (each(ids).logits[0, len(prompt) - 1 : -1] for each in (exact, model))
        chosen = logits.gather(1, ids[0, len(prompt) :, None]).flatten()
        # The chosen logit and the best may each be off by twice the reference's own error.
        assert (logits.amax(1) - chosen).max() <= 4 * (rounded - logits).abs().max()


@pytest.mark.gpu
def test_decoding_on_the_gpu_replays_one_graph_and_waits_only_for_events(monkeypatch):
    model = tiny_model().cuda()
    generator = Generator(model)
    first, second = prompts_of(5, 9)
    generator.generate(first, max_new_tokens=20, top_p=0.9)
    expected = greedy(model, second, 20)
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    monkeypatch.setattr(DecodeStep, "run", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            completion = generator.generate(second, max_new_tokens=20, ignore_eos=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert completion.token_ids == expected
    assert replays == replays[:1] * 20


@pytest.mark.gpu
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = tiny_model()
    expected = reference(model)
    with torch.cuda.device(0):
        assert generate(model.to("cuda:1")) == expected
        assert torch.cuda.current_device() == 0
