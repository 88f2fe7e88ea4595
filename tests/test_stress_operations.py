"""Wrong and extreme arguments to every operation: the reference's answer, or an error that explains."""

import inspect

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies
from torch import Tensor
from torch.utils import _pytree as pytree

import fastlm
from fastlm.validation import poisoned_outputs
from tests.mutations import chooser, mutated, outcome, searching


def valid_calls():
    """By operation, every argument. Each size has one meaning within a call."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def int32(*values):
        return torch.tensor(values, dtype=torch.int32)

    x, scores = normal(3, 5, 24), {"causal": True, "window": (4, None), "scale": 0.3, "softcap": 9.0}
    scores |= {"alibi_slopes": normal(4).abs(), "sinks": normal(4), "return_lse": True}
    rms_norm = {"x": x, "weight": normal(24), "eps": 1e-5}
    layer_norm = rms_norm | {"bias": normal(24)}
    softmax = {"x": x, "dim": -1, "temperature": 0.7}
    filters = {"logits": normal(3, 40), "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01}
    per_row = {name: torch.full((3,), value) for name, value in filters.items() if name != "logits"}
    loss = {"target": torch.tensor([1, -100, 0]), "weight": normal(11).abs(), "ignore_index": -100}
    loss |= {"reduction": "mean", "label_smoothing": 0.0}
    dense = {"q": normal(3, 4, 5, 8), "k": normal(3, 2, 7, 8), "v": normal(3, 2, 7, 6), "dropout_p": 0.0}
    dense |= {"mask": normal(3, 1, 5, 7) > -1, "key_mask": normal(3, 7) > -1, "bias": normal(3, 4, 5, 7)}
    packed = {"q": normal(9, 4, 8), "k": normal(7, 2, 8), "v": normal(7, 2, 6), "dropout_p": 0.25}
    packed |= {"cu_seqlens_q": int32(0, 4, 9), "cu_seqlens_k": int32(0, 2, 7)}
    packed |= {"max_seqlen_q": 5, "max_seqlen_k": None}
    paged = {"q": normal(3, 4, 5, 16), "k_cache": normal(9, 2, 7, 16), "v_cache": normal(9, 2, 7, 16)}
    paged |= {"page_table": int32([0, 1], [5, 3], [8, 2]), "lengths": int32(12, 3, 7)}
    paged |= {"k": normal(3, 2, 5, 16), "v": normal(3, 2, 5, 16), "cos": normal(14, 8), "sin": normal(14, 8)}
    head = {"input": normal(3, 24), "linear_weight": normal(11, 24), "linear_bias": normal(11)}
    return {
        "attention": dense | scores,
        "varlen_attention": packed | scores,
        "paged_attention": paged | scores | {"return_lse": False},
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
        "add_layer_norm": layer_norm | {"residual": normal(3, 5, 24)},
        "add_rms_norm": rms_norm | {"residual": normal(3, 5, 24)},
        "softmax": softmax,
        "log_softmax": softmax | {"dim": 1, "temperature": normal(3, 1, 24).abs() + 0.5},
        "sample": filters | per_row | {"seed": torch.arange(3), "offset": 5},
        "sampling_probs": filters,
        "cross_entropy": loss | {"input": normal(3, 11)},
        "linear_cross_entropy": loss | head | {"weight": None, "label_smoothing": 0.1},
        "linear": {"x": x, "weight": normal(11, 24), "bias": normal(11)},
        "rotary": {"x": normal(3, 4, 5, 16), "cos": normal(5, 6), "sin": normal(5, 6), "interleaved": False},
        "gated_activation": {"gate": x, "up": normal(3, 5, 24), "activation": "gelu"},
    }


CALLS = valid_calls()
WITHOUT_GRADIENTS = ("paged_attention", "sample", "sampling_probs")


def test_every_operation_has_a_valid_call():
    operations = {name for name in fastlm.__all__ if inspect.isfunction(getattr(fastlm, name))}
    assert operations - {"backend", "patch", "unpatch"} == set(CALLS)
    for name, arguments in CALLS.items():
        run(name, pytree.tree_map_only(Tensor, Tensor.clone, arguments), differentiates=True)


def is_floating(value):
    return isinstance(value, Tensor) and value.is_floating_point()


def run(name, arguments, differentiates):
    """The results, and then the gradients."""
    torch.manual_seed(0)
    names = [key for key in ("q", "k", "v", "x", "input", "gate", "up") if is_floating(arguments.get(key))]
    names = names if differentiates and name not in WITHOUT_GRADIENTS else []
    leaves = {key: arguments[key].detach().requires_grad_() for key in names}
    results = pytree.tree_leaves(getattr(fastlm, name)(**arguments | leaves))
    if not results[0].requires_grad:
        return results
    grad = torch.randint(-2, 3, results[0].shape).to(results[0])
    return [*results, *torch.autograd.grad(results[0], list(leaves.values()), grad, materialize_grads=True)]


def is_moderate(value):
    """Near the limits of a dtype, the order of the arithmetic decides what overflows and what cancels."""
    if is_floating(value):
        sizes = value.detach().double().abs()
        return not value.is_meta and bool(((sizes == 0) | ((sizes > 1e-9) & (sizes < 500))).all())
    return not isinstance(value, int | float) or value == 0 or 1e-9 < abs(value) < 500


def check(name, choose):
    arguments = mutated(CALLS[name], choose)
    differentiates = choose("with gradients", [False, True])
    with poisoned_outputs():
        actual = outcome(run, name, arguments, differentiates)
    with fastlm.backend("reference"):
        plain = outcome(run, name, arguments, differentiates)
    if isinstance(actual, Exception) or isinstance(plain, Exception):
        assert type(actual) is type(plain), f"the kernels gave {actual!r}, and the reference {plain!r}"
        return
    assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in plain]
    if not all(map(is_moderate, pytree.tree_leaves([arguments, plain[0]]))):
        return
    # This is a net for wrong answers. The accuracy rule holds the last digits, in each operation's own tests.
    floating = filter(is_floating, arguments.values())
    share = max(1e-4, *(8 * torch.finfo(each.dtype).eps for each in floating))
    for result, expected in zip(actual, plain, strict=True):
        largest = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item() if expected.numel() else 1
        tolerance = share * largest if is_floating(result) else 0
        torch.testing.assert_close(result, expected, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("name", CALLS)
@searching
@hypothesis.given(data=strategies.data())
def test_an_operation_answers_or_explains(name, data):
    check(name, chooser(data))


@pytest.mark.parametrize("name", ["gpu", "", None, 1, ["cpu"]])
def test_an_unknown_back_end_is_named(name):
    with pytest.raises(ValueError, match=r"backend is .*; expected one of"), fastlm.backend(name):
        pass


def test_an_expanded_cache_is_read_but_never_written():
    arguments = CALLS["paged_attention"]
    arguments = arguments | {"v_cache": arguments["v_cache"][:1].expand(9, -1, -1, -1)}
    with pytest.raises(ValueError, match="v_cache is expanded"):
        fastlm.paged_attention(**arguments)
    arguments |= dict.fromkeys(("k", "v", "cos", "sin"))
    plain = arguments | {"v_cache": arguments["v_cache"].contiguous()}
    assert torch.equal(fastlm.paged_attention(**arguments), fastlm.paged_attention(**plain))


def test_negated_indices_are_read_by_their_values():
    arguments = CALLS["varlen_attention"] | {"dropout_p": 0.0}
    negated = arguments | {"cu_seqlens_k": torch._neg_view(-arguments["cu_seqlens_k"])}
    assert torch.equal(fastlm.varlen_attention(**negated)[0], fastlm.varlen_attention(**arguments)[0])


def test_a_loss_over_no_features_has_gradients():
    x, head = torch.ones(3, 0, requires_grad=True), torch.ones(4, 0, requires_grad=True)
    loss = fastlm.linear_cross_entropy(x, head, torch.arange(3))
    loss.backward()
    assert loss.exp().item() == pytest.approx(4)


@pytest.mark.parametrize("option", [{"top_p": 10**400}, {"top_k": np.ones(2)}], ids=["top_p", "top_k"])
def test_a_number_that_does_not_convert_is_named(option):
    with pytest.raises((TypeError, ValueError), match=r"^top_. is .*; expected"):
        fastlm.sample(torch.ones(4), **option)
