"""A row's bits on the CPU depend on nothing but that row: not on threads, its batch, chunking or paging."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastlm
from fastlm.backends import cpu
from fastlm.ops.linear import fused_linear, pack
from fastlm.options import NormOptions

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True, params=cpu.instruction_sets())
def on_each_set(request):
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    with fastlm.backend("cpu"), cpu.instruction_set(request.param):
        yield
    torch.set_num_threads(threads)


def attention_call(queries, keys, **options):
    def make(dtype):
        q = torch.randn(1, 4, queries, 40, dtype=dtype)
        k, v = torch.randn(2, 1, 2, keys, 40, dtype=dtype)
        return lambda: fastlm.attention(q, k, v, **options)

    return make


def linear_call(rows):
    def make(dtype):
        x, weight = torch.randn(rows, 500, dtype=dtype), pack(torch.randn(330, 500, dtype=dtype))
        return lambda: fused_linear(x, weight, norm=NormOptions(None, None, 1e-5, True), activation="gelu")

    return make


def rows_call(operation):
    def make(dtype):
        x = torch.randn(37, 5001, dtype=dtype)
        return lambda: operation(x)

    return make


CALLS = {
    "prefill": attention_call(300, 600, causal=True),
    "decode": attention_call(2, 3000, window=(2100, 0)),
    "linear, one row": linear_call(1),
    "linear, two slabs": linear_call(700),
    "norm": rows_call(fastlm.layer_norm),
    "softmax": rows_call(fastlm.softmax),
    "sample": rows_call(lambda x: fastlm.sample(x, top_p=0.9, seed=1, offset=0)),
    "gated activation": rows_call(lambda x: fastlm.gated_activation(x, x)),
}


@pytest.mark.parametrize("name", CALLS)
def test_thread_count(name, dtype):
    call = CALLS[name](dtype)
    torch.set_num_threads(1)
    alone = call()
    for threads in (2, 5):
        torch.set_num_threads(threads)
        assert torch.equal(call(), alone)


def test_callers_in_several_threads(dtype):
    calls = [make(dtype) for make in CALLS.values()]
    torch.set_num_threads(1)
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call(), calls * 2))
    assert all(map(torch.equal, results, expected * 2))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("widened", [False, True])
def test_linear_row_count(dtype, gated, widened):
    weight = pack(torch.randn(150, 203, dtype=dtype), gated)
    x = torch.randn(120, 203, dtype=torch.float32 if widened else dtype)
    norm = NormOptions(torch.randn(203), None, 1e-5, False)
    whole = fused_linear(x, weight, norm=norm, activation="silu", gated=gated)
    pieces = x.split([1, 2, 3, 4, 5, 6, 7, 8, 16, 17, 33, 18])
    parts = [fused_linear(piece, weight, norm=norm, activation="silu", gated=gated) for piece in pieces]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("options", [{}, {"window": (270, 0), "softcap": 5.0}], ids=["causal", "window"])
@pytest.mark.parametrize("page_size", [1, 16, 100])
def test_attention_chunking_and_paging(dtype, options, page_size):
    length = 800
    q = torch.randn(1, 6, length, 48, dtype=dtype)
    k, v = torch.randn(2, 1, 2, length, 48, dtype=dtype)
    whole = fastlm.paged_attention(q, k, v, None, torch.tensor([length], dtype=torch.int32), **options)

    pages = length // page_size
    caches = torch.full((2, pages, 2, page_size, 48), torch.nan, dtype=dtype)
    table = torch.randperm(pages, dtype=torch.int32)[None]
    for start, end in itertools.pairwise([0, 1, 7, 255, 256, 257, 300, 570, 571, 575, 799, 800]):
        new_q, new_k, new_v = (tensor[:, :, start:end] for tensor in (q, k, v))
        lengths = torch.tensor([end], dtype=torch.int32)
        chunk = fastlm.paged_attention(new_q, *caches, table, lengths, k=new_k, v=new_v, **options)
        assert torch.equal(chunk, whole[:, :, start:end])


def test_plain_linear_row_count(dtype):
    x, weight = torch.randn(600, 4500, dtype=dtype), torch.randn(37, 4500, dtype=dtype)
    parts = [fastlm.linear(piece, weight) for piece in x.split([1, 2, 3, 4, 5, 6, 7, 8, 9, 33, 522])]
    assert torch.equal(torch.cat(parts), fastlm.linear(x, weight))


@pytest.mark.parametrize("size", [1, 24, 300])
def test_few_queries_as_among_many(dtype, size):
    q = torch.randn(1, 1, 70, size, dtype=dtype)
    k, v = torch.randn(2, 1, 1, 333, size, dtype=dtype)
    lengths = torch.tensor([333], dtype=torch.int32)
    whole = fastlm.paged_attention(q, k, v, None, lengths)
    for count in range(1, 10):
        assert torch.equal(
            fastlm.paged_attention(q[:, :, -count:], k, v, None, lengths), whole[:, :, -count:]
        )


def test_attention_beside_other_sequences(dtype):
    q = torch.randn(3, 4, 1, 32, dtype=dtype)
    k, v = torch.randn(2, 3, 2, 1500, 32, dtype=dtype)
    lengths = torch.tensor([3, 1500, 700], dtype=torch.int32)
    torch.set_num_threads(2)
    together = fastlm.paged_attention(q, k, v, None, lengths)
    for one in map(slice, range(3), range(1, 4)):
        assert torch.equal(fastlm.paged_attention(q[one], k[one], v[one], None, lengths[one]), together[one])
