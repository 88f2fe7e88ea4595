"""What only a real GPU shows: streams, devices, graphs, overlapping launches and TF32."""

import pytest
import torch

import fastlm
from fastlm.ops.linear import fused_linear
from fastlm.options import NormOptions

pytestmark = pytest.mark.gpu


def every_operation(backend, device="cuda"):
    """Inputs, and a function that runs each of the back end's inference kernels on them."""

    def random(*shape):
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    inputs = [random(3, 1024), random(2, 50257), random(2, 8, 1, 64), random(2, 2, 1, 64)]
    x, logits, q, new = inputs
    weight, caches = random(512, 1024), random(2, 24, 2, 64, 64)
    table = torch.randperm(24, device=device).int().view(2, 12)
    lengths = torch.tensor([700, 70], dtype=torch.int32, device=device)

    def run():
        with fastlm.backend(backend):
            return [
                *fastlm.add_layer_norm(x, x),
                fastlm.softmax(logits, temperature=0.7),
                fastlm.sample(logits, top_k=900, top_p=0.9, seed=1, offset=2),
                fastlm.paged_attention(q, *caches, table, lengths, k=new, v=new),
                fused_linear(
                    x, weight, norm=NormOptions(None, None, 1e-5, False), activation="silu", gated=True
                ),
            ]

    return inputs, run


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result.cpu(), wanted.cpu())


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    return request.param


def test_kernels_run_on_the_current_stream(backend):
    inputs, run = every_operation(backend)
    expected = run()
    values = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the NaN
        for tensor, value in zip(inputs, values, strict=True):
            tensor.copy_(value)
        results = run()
    torch.cuda.synchronize()
    assert_same(results, expected)


def test_a_graph_follows_its_inputs(backend):
    inputs, run = every_operation(backend)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()
    for _ in range(3):
        for tensor in inputs:
            tensor.normal_()
        graph.replay()
        assert_same(results, run())


def test_a_graph_draws_fresh_numbers(backend):
    logits = torch.zeros(8, 50257, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with fastlm.backend(backend):
        fastlm.sample(logits, top_p=0.9)
        with torch.cuda.graph(graph):
            tokens = fastlm.sample(logits, top_p=0.9)
    draws = set()
    for _ in range(5):
        graph.replay()
        draws.add(tuple(tokens.tolist()))
    assert len(draws) == 5


def test_a_graph_drops_fresh_weights():
    q = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    fastlm.attention(q, q, q, dropout_p=0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fastlm.attention(q, q, q, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(backend):
    torch.manual_seed(0)
    _, run = every_operation(backend, "cuda:1")
    with torch.cuda.device(1):
        expected = run()
    with torch.cuda.device(0):
        assert_same(run(), expected)
        assert torch.cuda.current_device() == 0


def test_overlapping_launches_wait_for_their_inputs():
    """Each kernel reads what the last one wrote, as rows or as a weight, in memory that is reused at once."""
    torch.manual_seed(0)
    start, weight = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)

    def chain(after_each):
        x, matrix = start[:4], weight
        for _ in range(50):
            matrix = after_each(fastlm.layer_norm(matrix))
            x = after_each(fastlm.rms_norm(after_each(fused_linear(x, matrix))))
            keys = matrix.view(1, 4, 4096, 64)
            seen = after_each(fastlm.attention(x.view(1, 64, 1, 64), keys, keys))
            x = after_each(fused_linear(after_each(fastlm.softmax(x)), matrix, residual=seen.view(4, 1024)))
            matrix = after_each(fastlm.add_rms_norm(matrix, weight)[0])
        return x

    with fastlm.backend("cuda"):
        expected = chain(lambda result: (torch.cuda.synchronize(), result)[1])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = chain(lambda result: result)
    assert expected.isfinite().all()
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


def test_tf32_follows_torch(monkeypatch):
    q, k, v = torch.randn(3, 1, 2, 256, 64, device="cuda")
    exact = fastlm.attention(q.double(), k.double(), v.double())
    assert (fastlm.attention(q, k, v) - exact).abs().max() < 1e-5
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert 1e-5 < (fastlm.attention(q, k, v) - exact).abs().max() < 1e-2


@pytest.mark.parametrize("size", [64, 128])
def test_attention_backward_repeats_bit_for_bit(size):
    q, k, v = (
        torch.randn(2, heads, 1024, size, device="cuda").bfloat16().requires_grad_() for heads in (8, 2, 2)
    )
    bias = torch.randn(1, 8, 1024, 1024, device="cuda").bfloat16().requires_grad_()
    grad = torch.randn_like(q)

    def gradients():
        return torch.autograd.grad(fastlm.attention(q, k, v, bias=bias, causal=True), (q, k, v, bias), grad)

    expected = gradients()
    for _ in range(5):
        assert_same(gradients(), expected)
