import random

import pytest
import torch

import fastlm
from fastlm.validation.attention import check_packed
from tests.support import assert_values, cases, not_cuda, only, seeds


@cases("varlen_attention")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    assert target.ran_both_passes("attention")


@not_cuda
@seeds(12, on_triton=1)
def test_random_shapes(target, seed):
    draw = random.Random(seed)
    check_packed(
        target.random_trial(seed),
        (draw.choice([2, 4]), draw.choice([1, 2])),
        [(draw.randint(1, 90), draw.randint(1, 90)) for _ in range(draw.randint(1, 4))],
        draw.randint(2, 70),
        window=draw.choice([None, (draw.randint(0, 50), draw.randint(0, 50))]),
        **{name: draw.random() < 0.5 for name in ("causal", "alibi", "sinks")},
    )


@only("triton-gpu")
def test_long_documents(target):
    documents = [(length, length) for length in (2048, 1, 777, 1300, 64)]
    check_packed(target.trial(torch.bfloat16), (4, 2), documents, 128, causal=True)


@not_cuda
def test_a_document_is_as_if_alone_even_beside_nan(target):
    q, k, v = target.trial().normal(3, 4, 2, 16)
    for tensor in (q, k, v):
        tensor[:2] = torch.nan
    starts = torch.tensor([0, 2, 4], device=target.device)
    out = fastlm.varlen_attention(q, k, v, starts, starts, max_seqlen_q=100, max_seqlen_k=2, causal=True)
    alone = fastlm.attention(*(tensor[None, 2:].transpose(1, 2) for tensor in (q, k, v)), causal=True)
    torch.testing.assert_close(out[2:], alone[0].transpose(0, 1))


@only("triton-gpu")
def test_tokens_of_no_sequence_give_zeros_on_a_gpu(target):
    q = target.trial().normal(5, 2, 16).requires_grad_()
    starts = torch.tensor([0, 3], device=target.device)
    out = fastlm.varlen_attention(q, q, q, starts, starts, max_seqlen_q=3, max_seqlen_k=3)
    out.sum().backward()
    assert_values(torch.stack([out, q.grad])[:, 3:], 0)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_empty(target, queries, keys):
    q, k = (target.trial().normal(tokens, 2, 16) for tokens in (queries, keys))
    starts = (torch.tensor([0, 0, tokens], device=target.device) for tokens in (queries, keys))
    assert torch.equal(fastlm.varlen_attention(q, k, k, *starts), torch.zeros_like(q))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(1, 5, 2, 8)}, ValueError, r"expected \[tokens,H,D\]"),
        ({"cu_seqlens_q": torch.tensor([0.0, 5.0])}, TypeError, "cu_seqlens_q has dtype"),
        ({"cu_seqlens_q": torch.tensor([1, 2, 5])}, ValueError, "rise from 0 to the 5 tokens"),
        ({"cu_seqlens_k": torch.tensor([0, 6, 5])}, ValueError, "cu_seqlens_k is"),
        ({"cu_seqlens_k": torch.tensor([0, 2, 4])}, ValueError, "cu_seqlens_k is"),
        ({"cu_seqlens_k": torch.tensor([0, 5])}, ValueError, "that of cu_seqlens_q"),
        ({"max_seqlen_q": 2}, ValueError, "max_seqlen_q is 2; expected at least 3"),
    ],
)
def test_bad_input(changes, error, message):
    good = dict.fromkeys("qkv", torch.ones(5, 2, 8))
    good |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], torch.tensor([0, 2, 5]))
    with pytest.raises(error, match=message):
        fastlm.varlen_attention(**good | changes)
