"""What is particular to the CPU kernels: their own arithmetic, packed weights, and checks on indices."""

import itertools
import weakref

import pytest
import torch
from torch.nn import functional

from fastlm.backends import cpu
from fastlm.ops.layout import contiguous
from fastlm.options import (
    ACTIVATIONS,
    AttentionOptions,
    CacheUpdate,
    LinearOptions,
    NormOptions,
    SamplingOptions,
)
from tests.support import watch_kernels

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=cpu.instruction_sets())
def isa(request):
    torch.manual_seed(0)
    with cpu.instruction_set(request.param):
        yield


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value_is_read_exactly(isa, dtype):
    values = every_value(dtype)
    out = torch.empty(values.shape)
    cpu.packed_rows(cpu.pack_weight(values, False), torch.tensor([0]), out)
    assert_same(out, values.float())


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.5, 1.0078125, 0.75])
def test_results_are_rounded_to_nearest_even(isa, dtype, factor):
    values = every_value(dtype)
    # The processor's own conversion to bfloat16 gives zero below 2**-126.
    values = values.masked_fill(values.float().abs() < 2.0**-125, 0)
    out = torch.empty_like(values)
    cpu.gated_activation(values, torch.full_like(values, factor), out, 0)
    assert_same(out, (values.float() * factor).to(dtype))


@pytest.mark.parametrize(
    ("name", "formula"),
    [("silu", functional.silu), ("gelu", functional.gelu), ("gelu_tanh", torch.nn.GELU("tanh"))],
)
def test_activations_are_good_to_float32_over_their_range(isa, name, formula):
    x = torch.cat([torch.linspace(-20, 20, 40001), torch.tensor([-3e38, -1e9, -200, 200, 1e9, 3e38])])[None]
    out = torch.empty_like(x)
    cpu.gated_activation(x, torch.ones_like(x), out, ACTIVATIONS.index(name))
    torch.testing.assert_close(out.double(), formula(x.double()), rtol=3e-7, atol=1e-7)


def test_float32_attention_keeps_every_bit_of_a_value(isa):
    """On AMX a float32 travels as three bfloat16, and a query that sees one key must get it back whole."""
    q, k, v = torch.randn(3, 1, 2, 300, 40)
    out = torch.empty_like(v)
    cpu.attention(q, k, v, out, None, AttentionOptions(1.0, left=0, right=0), None)
    assert torch.equal(out, v)


def test_subnormal_arithmetic_is_back_after_a_call(isa):
    x = torch.randn(1, 100)
    cpu.softmax(x, torch.empty_like(x), 1.0, False)
    assert (torch.tensor(2.0**-120) / 1024).item() == 2.0**-130


@pytest.mark.parametrize("mean", [0.4, 0.6, 30, 1e6])
def test_layer_norm_on_both_sides_of_its_second_pass(isa, mean):
    x = torch.randn(4, 5000) + mean
    out = torch.empty_like(x)
    cpu.norm(x, None, out, None, NormOptions(None, None, 1e-5, True))
    torch.testing.assert_close(out.double(), functional.layer_norm(x.double(), (5000,)), rtol=0, atol=2e-6)


WIDTH = 20011
# Rows whose order, ties or few heavy tokens mislead a sample of them.
MISLEADING = {
    "rising": lambda: torch.linspace(-5, 5, WIDTH),
    "two values": lambda: (torch.rand(WIDTH) < 0.3).float(),
    "heavy cluster": lambda: torch.cat([torch.randn(60) + 7, torch.randn(WIDTH - 60)]),
    "plateau": lambda: torch.randn(WIDTH).clamp(max=1.5),
    "mostly hidden": lambda: torch.randn(WIDTH).masked_fill(torch.rand(WIDTH) < 0.999, -torch.inf),
    "heavy tails": lambda: torch.empty(WIDTH).exponential_() * 1.2,
}


@pytest.mark.parametrize("row", MISLEADING)
def test_the_cut_is_exact_wherever_the_sample_guesses(isa, row):
    logits = MISLEADING[row]()
    ordered, ids = logits.double().sort(descending=True, stable=True)
    probs = torch.empty(1, WIDTH)
    for top_k, top_p in itertools.product([WIDTH, 9000, 40], [0.03, 0.5, 0.9, 0.999]):
        cpu.sampling_probs(logits[None], probs, SamplingOptions(1.0, top_k, top_p, 0.0))
        count = int(probs.count_nonzero())
        assert probs[0, ids[:count]].all()
        masses = functional.pad(ordered[:top_k].softmax(0).cumsum(0), (1, 0))
        assert masses[count - 1] < top_p + 1e-6
        assert masses[count] >= top_p - 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_a_packed_weight_is_the_same_on_every_set(isa, dtype, gated):
    weight = torch.randn(70, 45, dtype=dtype)
    with cpu.instruction_set("baseline"):
        packed = cpu.pack_weight(weight.T.contiguous().T, gated)
    plain = cpu.extension.pack_weight(weight, gated, weight.new_empty)  # before any 12-bit coding
    assert torch.equal(packed.view(torch.uint8), plain.view(torch.uint8))
    out = torch.empty(45, 35 if gated else 70, dtype=dtype)
    cpu.packed_linear(torch.eye(45, dtype=dtype), packed, out, LinearOptions(gated=gated))
    assert torch.equal(out, (weight[:35] * weight[35:]).T if gated else weight.T)


def coded(weight):
    plain = cpu.extension.pack_weight(weight, False, weight.new_empty)
    return plain, cpu.extension.code_weight(plain, weight.new_empty)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_12_bit_weights_lose_nothing(isa, dtype):
    torch.manual_seed(0)
    weight = torch.randn(150, 1100).bfloat16()
    outliers = torch.tensor([3e4, -1e-30, 0.0, -77.0]).repeat(10).bfloat16()
    weight[0, :40] = weight[-1, -40:] = weight[40:80, 256] = outliers
    with cpu.instruction_set(isa):
        plain, packed = coded(weight)
        assert packed.nbytes < 0.76 * plain.nbytes
        rows = torch.empty_like(weight)
        cpu.packed_rows(packed, torch.arange(150), rows)
        assert torch.equal(rows, weight)
        for count in (1, 2, 7, 16, 33, 100):
            x = torch.randn(count, 1100, dtype=dtype)
            results = x.new_empty(2, count, 150)
            for each, out in zip((plain, packed), results, strict=True):
                cpu.packed_linear(x, each, out, LinearOptions())
            assert torch.equal(*results)


def test_weights_of_too_wide_a_range_stay_in_16_bits():
    weight = (torch.randn(64, 256) * torch.logspace(-20, 20, 256)).bfloat16()
    assert coded(weight)[1] is None
    rows = torch.empty_like(weight)
    cpu.packed_rows(cpu.pack_weight(weight, False), torch.arange(64), rows)
    assert torch.equal(rows, weight)


def test_float32_weights_are_halved_only_if_nothing_is_lost():
    weight = torch.randn(64, 256).bfloat16().float()
    assert cpu.pack_weight(weight, False).nbytes < 0.51 * weight.nbytes
    weight[-1, -1] = 1 + 2**-23
    rows = torch.empty_like(weight)
    cpu.packed_rows(cpu.pack_weight(weight, False), torch.arange(64), rows)
    assert torch.equal(rows, weight)


def test_a_program_reads_new_values_and_checks_them():
    weight, ids, out = torch.randn(5, 8), torch.tensor([1]), torch.empty(1, 8)
    program = cpu.extension.Program()
    program.record(cpu.packed_rows, (cpu.pack_weight(weight, False), ids, out))
    ids.fill_(4)
    program(2)
    assert torch.equal(out, weight[4:])
    ids.fill_(5)
    with pytest.raises(ValueError, match=r"ids\[0\]"):
        program(2)


def test_packed_weights_share_a_slab_that_goes_with_the_last():
    pages = cpu._HugePages()
    first, second = pages.empty(100, torch.float32), pages.empty(100, torch.bfloat16)
    assert second.data_ptr() - first.data_ptr() == 512
    slab = weakref.ref(pages._slab())
    del first
    assert slab() is not None
    del second
    assert slab() is None


@pytest.mark.parametrize(
    ("packed", "message"),
    [
        (lambda: torch.randn(2000), "not packed"),
        (lambda: cpu.pack_weight(torch.ones(6, 8), False)[:-1], "not packed"),
        (lambda: cpu.pack_weight(torch.ones(5, 8), False), "out features"),
        (lambda: cpu.pack_weight(torch.ones(12, 8), True), "gated"),
    ],
)
def test_a_wrong_packed_weight_is_refused(packed, message):
    with pytest.raises(ValueError, match=message):
        cpu.packed_linear(torch.ones(1, 8), packed(), torch.empty(1, 6), LinearOptions())


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_a_bad_id_is_named(bad):
    packed = cpu.pack_weight(torch.ones(5, 8), False)
    with pytest.raises(ValueError, match=rf"ids\[1\] is {bad}; expected 0 to 4"):
        cpu.packed_rows(packed, torch.tensor([4, bad]), torch.empty(2, 8))


@pytest.mark.parametrize(
    ("lengths", "pages", "message"),
    [
        ([1, 9], [2, 1], r"lengths\[1\] is 9; expected 0 to 8, the cache's capacity"),
        ([-1, 1], [2, 1], r"lengths\[0\] is -1"),
        ([1, 5], [2, 3], r"page_table\[1\]\[1\] is 3; expected 0 to 2"),
        ([1, 5], [-1, 1], r"page_table\[1\]\[0\] is -1"),
        ([1, 7], [2, 1], r"lengths\[1\] is 7; expected 0 to 6, the rotary positions"),
    ],
)
def test_a_bad_cache_index_is_named_before_anything_is_stored(lengths, pages, message):
    q, caches, angles = torch.ones(2, 1, 1, 8), torch.zeros(2, 3, 1, 4, 8), torch.ones(6, 4)
    options = AttentionOptions(1.0, key_lengths=int32(lengths), page_table=int32([[0, -1], pages]))
    for kernel in (cpu.cache_append, cpu.append_and_attend):
        with pytest.raises(ValueError, match=message):
            kernel(q, *caches, torch.empty_like(q), CacheUpdate(q, q, angles, angles), options)
    assert not caches.any()
    if "rotary" not in message:
        with pytest.raises(ValueError, match=message):
            cpu.attention(q, *caches, torch.empty_like(q), None, options, None)


@pytest.mark.parametrize("starts", [[1, 2, 6], [0, 7, 6], [0, -1, 6], [0, 2, 5], [0, 2, 7]])
def test_bad_sequence_starts_are_named(starts):
    q = torch.ones(1, 1, 6, 8)
    options = AttentionOptions(1.0, query_starts=int32([0, 3, 6]), key_starts=int32(starts))
    with pytest.raises(ValueError, match=r"cu_seqlens_k\[\d\] is"):
        cpu.attention(q, q, q, torch.empty_like(q), None, options, None)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((301, 263), (1, 0)),
        ((3, 12000), (1, 0)),
        ((12000, 3), (1, 0)),
        ((9, 4000), (1, 0)),
        ((7, 70, 81), (2, 0, 1)),
        ((3, 37, 5, 70), (0, 3, 2, 1)),
    ],
)
def test_a_transposed_input_is_copied_bit_for_bit(isa, dtype, shape, order):
    bits = torch.randint(256, (*shape[:-1], (shape[-1] + 1) * dtype.itemsize), dtype=torch.uint8)
    x = bits.view(dtype)[..., 1:].permute(order)
    with watch_kernels() as kernels:
        copy = contiguous(x)
    assert kernels == {"transposed_copy"}
    assert torch.equal(copy.view(torch.uint8), x.contiguous().view(torch.uint8))
