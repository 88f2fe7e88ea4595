import inspect
import math
import types

import pytest
import torch
from torch.nn import functional

import fastlm
from fastlm.validation.rows import check_cross_entropy, check_linear_cross_entropy
from tests.support import assert_values, cases, not_cuda, only, watch_kernels

CHUNKS_OF_4 = types.SimpleNamespace(batch_chunk_size=4)


@cases("cross_entropy")
def test_case(target, dtype, case):
    case.check(target.trial(dtype))
    del target.calls["matmul"]  # the CPU's own product
    assert target.ran_both_passes("cross_entropy")


@not_cuda
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_several_chunks(target, dtype, reduction):
    check_linear_cross_entropy(target.trial(dtype), 9, 32, 1000, reduction, CHUNKS_OF_4)


@not_cuda
def test_a_retained_graph_gives_the_same_gradient_again(target):
    trial = target.trial()
    x, weight = trial.normal(5, 16), trial.normal(40, 16).requires_grad_()
    loss = 3 * fastlm.linear_cross_entropy(x, weight, torch.arange(5, device=target.device))
    first, second = (torch.autograd.grad(loss, weight, retain_graph=keep)[0] for keep in (True, False))
    assert first.any() and torch.equal(first, second)


@only("triton-gpu")
def test_a_real_vocabulary(target):
    check_cross_entropy(target.trial(torch.bfloat16), 256, 262144)
    check_linear_cross_entropy(target.trial(torch.bfloat16), 1100, 256, 128256, "mean")


@only("triton-gpu")
def test_over_2_to_the_31_elements_and_a_target_out_of_range(target):
    logits = torch.zeros(2**16 + 1, 2**15, dtype=torch.bfloat16, device=target.device)
    logits[-1, 0] = 100
    ids = torch.ones(2**16 + 1, dtype=torch.int64, device=target.device)
    ids[-2] = 2**15
    assert_values(fastlm.cross_entropy(logits, ids, reduction="none")[-2:], [math.nan, 100], 1e-4)


@not_cuda
def test_class_weights_and_impossible_classes(target):
    trial = target.trial()
    logits = trial.normal(4, 9).index_fill(1, trial.tensor([2], torch.int64), -math.inf).requires_grad_()
    arguments = (logits, trial.tensor([0, 3, 5, 8], torch.int64), trial.uniform(9))
    losses = [
        function(*arguments, ignore_index=3) for function in (fastlm.cross_entropy, functional.cross_entropy)
    ]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))


@not_cuda
def test_all_rows_ignored(target):
    x = target.trial().normal(2, 9).requires_grad_()
    ids = torch.full((2,), -100, device=target.device)
    for loss in (fastlm.cross_entropy(x, ids), fastlm.linear_cross_entropy(x, x, ids)):
        assert loss.isnan()
        assert_values(torch.autograd.grad(loss, x)[0], 0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("soft", [False, True], ids=["ids", "probabilities"])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0.0), (True, 0.0), (True, 0.2)])
@pytest.mark.parametrize(("batch", "extra"), [((), ()), ((0,), ()), ((9,), ()), ((9,), (2, 3))])
def test_every_form_that_torch_takes(reduction, soft, weighted, smoothing, batch, extra):
    torch.manual_seed(0)
    shapes = ((*batch, 4), (5, *extra, 4), (5, *extra))
    x, matrix, bias = leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes
    ]
    logits = functional.linear(x, matrix.view(-1, 4), bias.flatten()).view(*batch, 5, *extra)
    labels = torch.rand_like(logits) if soft else torch.randint(5, (*batch, *extra))
    if batch and not soft:
        labels[1::3] = -100
    weight = torch.rand(5, dtype=torch.float64) if weighted else None
    settings = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}

    def with_gradients(loss):
        return loss, torch.autograd.grad(loss.sin().sum(), leaves, retain_graph=True)

    expected = functional.cross_entropy(logits, labels, **settings)
    fused = fastlm.linear_cross_entropy(x, matrix, labels, linear_bias=bias, options=CHUNKS_OF_4, **settings)
    for loss in (fastlm.cross_entropy(logits, labels, **settings), fused):
        torch.testing.assert_close(loss, expected, equal_nan=True)
        if logits.numel():
            torch.testing.assert_close(with_gradients(loss), with_gradients(expected))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("weight", [None, torch.ones(4096)], ids=["swept", "composed"])
def test_the_logits_are_never_held_whole(reduction, weight):
    x, matrix = (torch.randn(rows, 2, requires_grad=True) for rows in (64, 4096))
    settings = {"weight": weight, "reduction": reduction, "label_smoothing": 0.1, "options": CHUNKS_OF_4}
    with torch.profiler.profile(profile_memory=True) as profile:
        fastlm.linear_cross_entropy(x, matrix, torch.zeros(64).long(), **settings).sum().backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    assert 4 * 4096 * 4 <= peak < 64 * 4096 * 4


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_the_signature_is_torchs(name):
    if not hasattr(functional, name):
        pytest.skip("this torch does not have it")
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters.values() for module in (fastlm, functional)
    )
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def test_the_deprecated_reduction_arguments():
    with pytest.warns(UserWarning, match="reduction='sum'"):
        loss = fastlm.cross_entropy(torch.zeros(3, 2), torch.zeros(3).long(), size_average=False)
    assert_values(loss, 3 * math.log(2), 1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target": torch.tensor([0, 5])}, ValueError, r"target holds 5; expected a class in \[0, 4\]"),
        ({"target": torch.tensor([0, -1])}, ValueError, "target holds -1"),
        ({"target": torch.tensor([0])}, ValueError, r"target has shape \[1\]"),
        ({"target": torch.tensor([0.0, 1.0])}, ValueError, "probabilities"),
        ({"target": torch.ones(2, 5), "ignore_index": 1}, ValueError, "ignore_index is 1"),
        ({"weight": torch.ones(4)}, ValueError, "weight has shape"),
        ({"reduction": "max"}, ValueError, "reduction is 'max'"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing is 2.0"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = {"target": torch.tensor([0, 4]), **changes}
    with pytest.raises(error, match=message):
        fastlm.cross_entropy(torch.ones(2, 5), **arguments)
    with pytest.raises(error, match=message):
        fastlm.linear_cross_entropy(torch.ones(2, 3), torch.ones(5, 3), **arguments)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignore_index", [-100, 2])
@pytest.mark.parametrize("rows", [4, 70])
def test_a_small_call_keeps_the_rules_on_torchs_kernel(dtype, reduction, ignore_index, rows):
    """Row 2 is ignored in half of the cases, and then holds NaN."""
    logits, target = torch.randn(rows, 90).to(dtype), torch.arange(rows)
    logits[target == ignore_index] = math.nan
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": 0.1}

    def results():
        leaf = logits.clone().requires_grad_()
        loss = fastlm.cross_entropy(leaf, target, **options)
        return fastlm.cross_entropy(logits, target, **options), loss, torch.autograd.grad(loss.sum(), leaf)

    with watch_kernels() as kernels:
        actual = results()
    assert ("cross_entropy" in kernels) == (reduction == "none" or ignore_index == 2)
    with fastlm.backend("cpu"):
        torch.testing.assert_close(actual, results())


def test_an_unreduced_loss_in_training_does_not_depend_on_the_batch():
    logits, target = torch.randn(1000, 100, requires_grad=True), torch.randint(100, (1000,))
    few, all_ = (fastlm.cross_entropy(logits[:n], target[:n], reduction="none") for n in (64, 1000))
    assert torch.equal(few, all_[:64])


def test_a_small_call_keeps_the_mass_of_many_unlikely_classes():
    logits = torch.zeros(1, 4096).index_fill(1, torch.tensor([0]), 16.7)
    loss = fastlm.cross_entropy(logits, torch.tensor([0]))
    assert loss.item() == pytest.approx(math.log1p(4095 * math.exp(-16.7)), rel=0.01)
