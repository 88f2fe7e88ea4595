"""Wrong and extreme arguments to the CPU extension itself, past the operations' checks.

`make test-sanitized` runs these too, where any access outside a tensor is an error.
"""

import functools
import inspect
from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch import Tensor
from torch.utils import _pytree as pytree

import fastlm
from fastlm import backends
from fastlm.backends import cpu
from fastlm.backends.contract import Declined
from fastlm.ops import linear
from fastlm.options import NormOptions
from tests.mutations import TENSOR_CHANGES, UNREADABLE, chooser, mutated, searching
from tests.test_stress_operations import CALLS, run

# DLPack does not show that a view is negated, so the operations resolve those.
CHANGES = {name: change for name, change in (TENSOR_CHANGES | UNREADABLE).items() if name != "negated"}
SETTINGS = ("get_instruction_set", "set_instruction_set", "trim_heap")
ENTRY_POINTS = [
    name for name, _ in inspect.getmembers(cpu.extension, inspect.isbuiltin) if name not in SETTINGS
]


def is_readable(value):
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return is_dense and value.data_ptr() != 0


def copied(arguments):
    """In fresh contiguous memory."""
    return pytree.tree_map_only(
        is_readable, lambda each: each.new_empty(each.shape).copy_(each.detach()), arguments
    )


@functools.cache
def valid_calls():
    """By entry point, the arguments that the operations gave it."""
    calls = {name: [] for name in ENTRY_POINTS}

    def recorded(function):
        def record(*arguments):
            result = function(*arguments)
            calls[function.__name__].append(copied(arguments))
            return result

        return record if inspect.isbuiltin(function) else function

    x, weight = torch.linspace(-1, 1, 3 * 40).view(3, 40), torch.linspace(1, 2, 70 * 40).view(70, 40)
    entries = {name: recorded(getattr(cpu.extension, name)) for name in ENTRY_POINTS}
    with (
        fastlm.backend("cpu"),
        backends.wrapping_kernels(recorded),
        mock.patch.multiple(cpu.extension, **entries),
    ):
        for name, arguments in CALLS.items():
            run(name, copied(arguments), differentiates=True)
        fastlm.paged_attention(**copied(CALLS["paged_attention"]) | {"return_lse": True})
        entries["transposed_copy"](weight.view(2, 1, 35, 40).mT, torch.empty(2, 1, 40, 35))
        fastlm.softmax(x.clone().requires_grad_(), 0).sum().backward()
        trained = pytree.tree_map_only(Tensor, Tensor.requires_grad_, copied(CALLS["add_layer_norm"]))
        sum(fastlm.add_layer_norm(**trained)).sum().backward()
        dense = copied(CALLS["attention"])
        dense["bias"].requires_grad_()
        sum(result.sum() for result in fastlm.attention(**dense)).backward()
        fused = {"norm": NormOptions(x[0], x[1], 1e-5, True), "residual": x[:, :35], "gated": True}
        linear.fused_linear(x, linear.pack(weight, gated=True), weight[:, 0], **fused)
        linear.embedding(torch.tensor([0, 69, 3]), linear.pack(weight))
        allocate = weight.bfloat16().new_empty
        coded = cpu.extension.code_weight(
            cpu.extension.pack_weight(weight.bfloat16(), False, allocate), allocate
        )
        entries["packed_rows"](coded, torch.tensor([0, 69, 3]), torch.empty(3, 40))
    return calls


def check(name, choose):
    calls = valid_calls()[name]
    arguments = mutated(calls[choose("call", range(len(calls)))], choose, CHANGES)
    function = getattr(cpu.extension, name)
    tidy = copied(arguments)
    with cpu.instruction_set(choose("instruction set", cpu.instruction_sets())):
        try:
            function(*arguments)
        except (TypeError, ValueError, Declined):
            return
        except RuntimeError:  # torch's, when it is asked for the memory
            if all(is_readable(each) for each in pytree.tree_leaves(arguments) if isinstance(each, Tensor)):
                raise
            return
        function(*tidy)
    for given, plain in zip(pytree.tree_leaves(arguments), pytree.tree_leaves(tidy), strict=True):
        if isinstance(given, Tensor):
            torch.testing.assert_close(given, plain, equal_nan=True, msg="the strides changed a result")


@pytest.mark.parametrize("name", ENTRY_POINTS)
@searching
@hypothesis.given(data=strategies.data())
def test_cpu_entry_point_refuses_or_ignores_strides(name, data):
    check(name, chooser(data))


@pytest.mark.parametrize("word", [-1, -4], ids=["the last end mark", "a panel's first outlier"])
def test_cpu_refuses_outliers_that_lead_outside_the_weight(word):
    coded, ids, out = copied(valid_calls()["packed_rows"][-1])
    coded.view(torch.int32)[word] = 1000
    with pytest.raises(ValueError, match="not packed"):
        cpu.packed_rows(coded, ids, out)


def test_cpu_refuses_an_expanded_output():
    with pytest.raises(ValueError, match="an output is expanded"):
        cpu.softmax(torch.ones(2, 8), torch.empty(8).expand(2, 8), 1.0, False)
