"""The checks themselves: each has to catch the fault that it is there for."""

import math

import pytest
import torch

from fastlm import validation
from fastlm.backends import cpu
from fastlm.validation import Mismatch, assert_accurate
from tests.support import guarded_outputs

EXACT = torch.tensor([1.0, 0.5, -math.inf], dtype=torch.float64)
PLAIN = EXACT.float() + 1e-3


def test_twice_the_plain_error_passes():
    assert_accurate(EXACT.float() + 1.99e-3, EXACT, PLAIN)


@pytest.mark.parametrize(
    "actual",
    [[1, 0.5021, -math.inf], [1, math.nan, -math.inf], [1, 0.5, -1e30], [math.inf, 0.5, -math.inf], [1]],
)
def test_more_does_not(actual):
    with pytest.raises(Mismatch):
        assert_accurate(torch.tensor(actual), EXACT, PLAIN)


@pytest.mark.parametrize("plain", [math.nan, math.inf])
def test_a_broken_plain_result_excuses_nothing(plain):
    with pytest.raises(Mismatch):
        assert_accurate(EXACT.float() + 0.1, EXACT, torch.full((3,), plain))


def test_guards_catch_a_store_beside_an_output():
    with pytest.raises(AssertionError, match="outside an output"), guarded_outputs():
        torch.ones(1).new_empty(4).as_strided((5,), (1,)).zero_()


def _leaves_a_row(kernel, x, residual, out, total, options):
    kernel(x[1:], residual, out[1:], total, options)


def _writes_to_its_input(kernel, x, *others):
    kernel(x, *others)
    x.zero_()


def _keeps_one_more(kernel, logits, probs, options):
    kernel(logits, probs, options._replace(top_k=options.top_k + 1))


def _draws_another_number(kernel, logits, tokens, options):
    kernel(logits, tokens, options._replace(offset=0))


@pytest.mark.parametrize(
    ("operation", "name", "kernel", "fault", "detail"),
    [
        ("norm", "rms", "norm", _leaves_a_row, "NaN"),
        ("norm", "rms", "norm", _writes_to_its_input, "x was written to"),
        ("sampling", "top-k", "sampling_probs", _keeps_one_more, "keeps the best 51"),
        ("sampling", "no filter", "sample", _draws_another_number, "drew token"),
    ],
)
def test_run_checks_reports_a_planted_fault(monkeypatch, operation, name, kernel, fault, detail):
    chosen = [case._replace(backends=("cpu",)) for case in validation.CASES[operation] if case.name == name]
    monkeypatch.setattr(validation, "CASES", {operation: chosen})
    assert [result.passed for result in validation.run_checks()] == [True] * 3
    real = getattr(cpu, kernel)
    monkeypatch.setattr(cpu, kernel, lambda *arguments: fault(real, *arguments))
    assert [not result.passed and detail in result.detail for result in validation.run_checks()] == [True] * 3
