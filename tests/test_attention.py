import math
import random

import pytest
import torch

import fastlm
from fastlm.validation import formulas
from fastlm.validation.attention import check_dense
from tests.support import assert_values, at_full_speed, cases, not_cuda, only, seeds

SIZE = 32  # a head size that every back end serves


@cases("attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran("attention") or target.ran_both_passes("attention")


@not_cuda
@seeds(24, on_triton=3)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    kv_heads = draw.randint(1, 2)
    full = (draw.randint(1, 2), kv_heads * draw.randint(1, 2), draw.randint(1, 100), draw.randint(2, 200))
    mask, bias = (
        draw.choice([None, tuple(draw.choice([1, size]) for size in full[:3]) + full[3:]]) for _ in range(2)
    )
    check_dense(
        target.random_trial(seed),
        *(full[0], (full[1], kv_heads), full[2:], draw.randint(2, 100)),
        value_size=draw.choice([None, draw.randint(1, 100)]),
        mask=mask,
        bias=bias,
        layout=draw.choice(["contiguous", "heads inside", "unaligned", "every other"]),
        **_random_options(draw),
    )


@only("cpu", "cuda")
@seeds(18, on_triton=0)
def test_random_shapes_with_few_queries(target, seed):
    draw = random.Random(seed)
    check_dense(
        target.random_trial(seed),
        *(draw.randint(1, 2), (2 * draw.randint(1, 5), 2), (draw.randint(1, 16), draw.randint(1, 700))),
        draw.choice([32, 64, 128]),
        layout=draw.choice(["contiguous", "heads inside", "padded"]),
        **_random_options(draw),
    )


def _random_options(draw):
    options = {name: draw.random() < 0.4 for name in ("causal", "padding", "alibi", "sinks", "lse")}
    window = tuple(draw.choice([None, draw.randint(0, 90)]) for _ in range(2))
    return options | {"window": window, "softcap": draw.choice([None, 4.0])}


@only("cpu-amx", "cpu-avx512_bf16", "cpu-avx2", "triton-gpu")
@pytest.mark.parametrize("size", [64, 128, 256, 512])
@pytest.mark.parametrize("options", [{"causal": True}, {"padding": True}], ids=["causal", "padding"])
def test_long_sequences(target, size, options):
    batch, heads, length = (2, (4, 2), 2048) if target.device == "cuda" else (1, (1, 1), 700)
    check_dense(target.trial(torch.bfloat16), batch, heads, (length, length), size, **options)


@at_full_speed
def test_65536_batches(target):
    check_dense(target.trial(torch.bfloat16), 65537, (1, 1), (2, 3), SIZE)


@only("triton-gpu", "cuda-gpu")
def test_over_2_to_the_31_elements(target):
    q = torch.zeros(2**12 + 1, 1, 1, 128, dtype=torch.bfloat16, device=target.device)
    kv = q.new_zeros(2**12 + 1, 1, 4096, 128)
    kv[-1, 0, -1] = 4096
    assert_values(fastlm.attention(q, kv, kv)[-1], 1)


def _inputs(target, queries, keys, dtype=torch.float32):
    trial = target.trial(dtype)
    lengths = (queries, keys, keys)
    return [trial.normal(1, 1, length, SIZE).requires_grad_(target.differentiates) for length in lengths]


def test_causal_is_aligned_to_the_last_key(target):
    v = target.trial().tensor([1, 2, 6]).view(1, 1, 3, 1).repeat(1, 1, 1, SIZE)
    assert_values(fastlm.attention(v[:, :, :1] * 0, v * 0, v, causal=True), 3, 1e-6)


def test_queries_that_see_no_key_give_zeros_even_if_nan(target):
    q, k, v = _inputs(target, 5, 2)
    q.detach()[:, :, :3] = math.nan
    out, lse = fastlm.attention(q, k, v, causal=True, return_lse=True)
    assert_values(out[:, :, :3], 0)
    assert_values(lse[:, :, :3], -math.inf)
    assert_values(out[0, 0, 3], v[0, 0, 0].tolist(), 1e-6)
    if target.differentiates:
        out.sum().backward()
        assert_values(q.grad[:, :, :3], 0)
        assert all(tensor.grad.isfinite().all() for tensor in (q, k, v))


def test_a_wholly_padded_sequence(target):
    q, k, v = _inputs(target, 5, 2)
    key_mask = torch.zeros(1, 2, dtype=torch.bool, device=target.device)
    with torch.no_grad():
        assert_values(fastlm.attention(q, k, v, key_mask=key_mask), 0)
    if target.differentiates:
        for grad in torch.autograd.grad(fastlm.attention(q, k, v, key_mask=key_mask).sum(), (q, k, v)):
            assert_values(grad, 0)


@not_cuda
def test_a_huge_finite_bias(target):
    q, k, v = _inputs(target, 1, 4)
    bias = torch.full((1, 1, 1, 4), -1e9, device=target.device)
    fastlm.attention(q, torch.ones_like(k), v, bias=bias).sum().backward()
    assert_values(v.grad, 0.25, 1e-6)


@not_cuda
def test_the_lowest_finite_bias_hides_nothing_by_itself(target):
    q, k, v = _inputs(target, 1, 4)
    bias = torch.full((1, 1, 1, 4), torch.finfo(torch.float32).min, device=target.device)
    assert_values(fastlm.attention(q, k, v, bias=bias), v.mean(2).tolist(), 1e-6)


@pytest.mark.parametrize(
    "hider", ["key_mask", "window", *(pytest.param(name, marks=not_cuda) for name in ("mask", "bias"))]
)
def test_a_hidden_nan_is_as_if_absent(target, hider):
    q, k, v = _inputs(target, 3, 9)
    k.detach()[:, :, :2] = math.nan
    v.detach()[:, :, :2] = math.inf
    visible = torch.arange(9, device=target.device).unsqueeze(0) >= 2
    shared = {"window": (4, None)} if hider == "window" else {}
    hiding = {
        "key_mask": visible,
        "window": (4, None),
        "mask": visible.expand(1, 1, 3, 9),
        "bias": visible.float().log().view(1, 1, 1, 9),
    }
    out = fastlm.attention(q, k, v, **{hider: hiding[hider]})
    with fastlm.backend("reference"):
        expected = fastlm.attention(q, k[:, :, 2:], v[:, :, 2:], **shared)
    torch.testing.assert_close(out, expected)
    if target.differentiates:
        torch.testing.assert_close(
            *(torch.autograd.grad(result.sum(), (q, k, v)) for result in (out, expected))
        )


@pytest.mark.parametrize("holder", range(3), ids=list("qkv"))
def test_a_visible_nan_comes_out(target, dtype, holder):
    inputs = [tensor.detach() for tensor in _inputs(target, 1, 3, dtype)]
    inputs[holder][:, :, -1] = math.nan
    assert fastlm.attention(*inputs).isnan().all()


@pytest.mark.parametrize("scale", [0, -1])
def test_odd_scales(target, scale):
    check_dense(target.trial(), 1, (1, 1), (5, 9), SIZE, causal=True, scale=scale)


def test_expanded_keys_and_the_layout_of_the_output(target):
    trial = target.trial(torch.bfloat16)
    q = trial.normal(2, 5, 4, SIZE).transpose(1, 2)
    k, v = trial.normal(2, 1, 1, 9, SIZE).expand(2, 2, 4, 9, SIZE)
    out = fastlm.attention(q, k, v)
    dense = fastlm.attention(q.contiguous(), k.contiguous(), v.contiguous())
    assert out.transpose(1, 2).is_contiguous() and dense.is_contiguous()
    torch.testing.assert_close(out, dense)


@not_cuda
def test_a_mask_and_a_bias_may_have_any_strides(target):
    trial = target.trial()
    q, k, v = (tensor.detach() for tensor in _inputs(target, 20, 30))
    mask = (trial.uniform(1, 1, 30, 20) < 0.7).mT
    bias = trial.normal(1, 1, 20, 1)
    out = fastlm.attention(q, k, v, mask=mask, bias=bias)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, mask))


@not_cuda
def test_only_the_lse_is_used(target):
    q, k, v = _inputs(target, 5, 9)
    lse = fastlm.attention(q, k, v, scale=0.5, return_lse=True)[1]
    expected = torch.logsumexp(q @ k.mT / 2, 3)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (q, k)) for result in (lse, expected)))


@not_cuda
def test_dropout_drops_its_share_and_follows_torch(target):
    q = torch.zeros(1, 2, 64, 64, device=target.device)
    v = torch.eye(64, device=target.device).expand_as(q)
    torch.manual_seed(0)
    first, second = (fastlm.attention(q, q, v, dropout_p=0.25) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(fastlm.attention(q, q, v, dropout_p=0.25), first) and not torch.equal(first, second)
    assert_values(first[first != 0], 1 / 48, 1e-7)
    assert_values((first == 0).double().mean(), 0.25, 0.02)  # four standard deviations


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 3), (1, 0, 3), (1, 2, 0)])
def test_empty(target, batch, queries, keys):
    q = target.trial().normal(batch, 2, queries, SIZE).requires_grad_()
    k = target.trial().normal(batch, 1, keys, SIZE)
    out, lse = fastlm.attention(q, k, k, causal=True, return_lse=True)
    out.sum().backward()
    assert out.shape == q.shape and lse.shape == q.shape[:3]
    assert_values(torch.stack([out, q.grad]), 0)
    assert_values(lse, -math.inf)


@only("cpu")
def test_a_sequence_does_not_depend_on_the_others(target, dtype):
    q, k, v = target.trial(dtype).normal(3, 5, 2, 130, 64)
    assert torch.equal(fastlm.attention(q, k, v)[3:4], fastlm.attention(q[3:4], k[3:4], v[3:4]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(4, 3, 8)}, ValueError, r"q has shape \[4, 3, 8\]; expected \[B,H,L,D\]"),
        (
            {"k": torch.ones(2, 2, 5, 8).half()},
            TypeError,
            "k has dtype torch.float16; expected torch.float32",
        ),
        ({"k": torch.ones(2, 2, 5, 8, device="meta")}, ValueError, "k is on meta"),
        ({"k": torch.ones(2, 3, 5, 8)}, ValueError, "heads that divides 4"),
        ({"k": torch.ones(2, 2, 5, 7)}, ValueError, "D = 8"),
        ({"v": torch.ones(2, 2, 6, 8)}, ValueError, "v has shape"),
        ({"q": torch.ones(1, 4, 3, 8)}, ValueError, "batch size, 1"),
        ({"mask": torch.ones(2, 5, dtype=torch.bool)}, ValueError, "goes in key_mask"),
        ({"mask": torch.ones(1, 1, 3, 5)}, TypeError, "mask has dtype torch.float32; expected torch.bool"),
        ({"bias": torch.ones(1, 2, 3, 5)}, ValueError, r"broadcast to \[2, 4, 3, 5\]"),
        ({"key_mask": torch.ones(2, 3, dtype=torch.bool)}, ValueError, r"expected \[2, 5\]"),
        ({"window": 3}, TypeError, r"window is 3; expected \(left, right\)"),
        ({"window": (-1, 0)}, ValueError, "left side is -1"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"softcap": -1}, ValueError, "softcap is -1.0"),
        ({"dropout_p": 1}, ValueError, "dropout_p is 1.0"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"expected \[4\] or \[2, 4\]"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks has shape \[2\]"),
    ],
)
def test_bad_input(changes, error, message):
    good = {"q": torch.ones(2, 4, 3, 8), "k": torch.ones(2, 2, 5, 8), "v": torch.ones(2, 2, 5, 8)}
    with pytest.raises(error, match=message):
        fastlm.attention(**good | changes)


@only("triton-gpu")
@pytest.mark.parametrize("layout", ["contiguous", "unaligned"])
@pytest.mark.parametrize(
    "sizes", [(16, 24), (24, 16), (40, 24), (16, 72), (72, 24), (136, 40), (192, 128)], ids=str
)
def test_unequal_head_sizes(target, sizes, layout):
    """Where tiles of two widths take turns in shared memory, Triton's assembler has gone wrong."""
    check_dense(
        target.trial(torch.bfloat16), 1, (2, 2), (90, 150), sizes[0], value_size=sizes[1], layout=layout
    )


@not_cuda
def test_huge_equal_scores_share_the_gradient(target):
    q = torch.full((1, 1, 128, SIZE), 4096.0, dtype=torch.bfloat16, device=target.device)
    v = torch.zeros_like(q, requires_grad=True)
    fastlm.attention(q, q, v).sum().backward()
    assert_values(v.grad, 1)


@not_cuda
def test_scattered_blocks_of_a_long_mask(target):
    """Whole, partial and hidden tiles in any order, with the longest whole run across the 64th tile."""
    trial = target.trial(torch.bfloat16)
    shown = trial.uniform(140) < 0.25
    shown[58:70] = shown[124:133] = True
    visible = shown.repeat_interleave(64)[None, :8950]
    visible[0, 200:300] = True
    mask = visible.expand(64, -1).contiguous()[None, None]
    inputs = {"q": trial.normal(1, 1, 64, SIZE), "k": trial.normal(1, 1, 8950, SIZE)}
    inputs["v"] = trial.normal(1, 1, 8950, SIZE).masked_fill(~visible.T, math.nan)
    trial.compare(
        lambda **tensors: fastlm.attention(**tensors, mask=mask),
        lambda **tensors: formulas.attention(**tensors, mask=mask)[:1],
        inputs,
    )
