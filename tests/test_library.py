"""Every operation as a registered operator: under torch.compile, torch.export, opcheck and dispatch modes."""

import functools
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fastlm
from fastlm import backends
from fastlm.backends.contract import Declined
from tests.operations import DIFFERENTIABLE, OPERATIONS, assert_close, every_operation
from tests.support import only, watch_kernels


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fastlm":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def results(run, x, differentiate):
    x = x.clone().requires_grad_(differentiate)
    out = run(x)
    return (out, *torch.autograd.grad(out.sin().sum(), x)) if differentiate else (out,)


def assert_same_kernels_and_results(run, function, x):
    differentiate = function in DIFFERENTIABLE.values()
    with fastlm.backend("cpu"), watch_kernels() as eager_kernels:
        expected = results(function, x, differentiate)
    with watch_kernels() as kernels:
        actual = results(run, x, differentiate)
    # A graph transposes columns into rows.
    assert kernels and (kernels == eager_kernels or eager_kernels == {"softmax_columns"})
    assert_close(actual, expected)


@every_operation
def test_a_compiled_graph_runs_the_kernels(function, x):
    torch.compiler.reset()
    assert_same_kernels_and_results(torch.compile(function, fullgraph=True, backend="aot_eager"), function, x)


@every_operation
def test_an_exported_program_is_saved_and_runs_the_kernels(function, x):
    file = io.BytesIO()
    with fastlm.backend("cpu"):
        torch.export.save(torch.export.export(Function(function), (x,)), file)
    file.seek(0)
    assert_same_kernels_and_results(torch.export.load(file).module(), function, x)


def test_exporting_under_the_reference_leaves_only_torchs_operators(x):
    with fastlm.backend("reference"):
        program = torch.export.export(Function(OPERATIONS["attention"]), (x,))
    assert "fastlm" not in program.graph_module.code
    assert_close(program.module()(x), OPERATIONS["attention"](x))


def test_opcheck_on_every_operator(x):
    with fastlm.backend("cpu"), Recorder() as recorder:
        for function in OPERATIONS.values():
            results(function, x, False)
            results(function, x, function in DIFFERENTIABLE.values())
    calls = dict(reversed(recorder.calls))
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastlm::")}
    assert {operator.name() for operator in calls} == registered
    for operator, arguments in calls.items():
        is_public = not operator.name().endswith(("backward", "stats", "sweep", "paged_attention", "sample"))
        leaves = [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in arguments]
        leaves[0].requires_grad_(is_public)
        torch.library.opcheck(operator, leaves)


def block(x, weight, target, padding):
    batch, length, width = x.shape
    normed, x = fastlm.add_rms_norm(x, x.cos(), weight[0])
    q = fastlm.linear(normed, weight).view(batch, length, 2, -1).transpose(1, 2)
    angles = torch.arange(length)[:, None] * torch.ones(width // 4)
    q = fastlm.rotary(q, angles.cos(), angles.sin())
    out = fastlm.attention(q, q, q, causal=True, key_mask=padding).transpose(1, 2).flatten(2)
    hidden = fastlm.layer_norm(fastlm.gated_activation(out, x)).flatten(0, 1)
    loss = fastlm.linear_cross_entropy(hidden, weight, target.flatten())
    return loss + fastlm.cross_entropy(fastlm.softmax(hidden, temperature=0.5), target.flatten())


def block_inputs(batch, length):
    x, weight = torch.randn(batch, length, 16), torch.randn(16, 16) / 4
    return x.requires_grad_(), weight.requires_grad_(), torch.randint(16, (batch, length)), x[..., 0] > -1


def test_inductor_compiles_once_for_all_shapes():
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for stance, shape in (("default", (3, 7)), ("fail_on_recompile", (5, 200))):
        inputs = block_inputs(*shape)
        with torch.compiler.set_stance(stance), watch_kernels() as kernels:
            actual = torch.autograd.grad(compiled(*inputs), inputs[:2])
        assert {"attention", "attention_backward", "norm_backward", "matmul"} <= kernels
        assert_close(actual, torch.autograd.grad(block(*inputs), inputs[:2]))


def test_export_with_dynamic_shapes():
    class Block(torch.nn.Module):
        def forward(self, x, weight, target, padding):
            return block(x, weight, target, padding)

    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=4096)}
    program = torch.export.export(Block(), block_inputs(3, 7), dynamic_shapes=(sizes, None, sizes, sizes))
    inputs = block_inputs(5, 200)
    assert_close(program.module()(*inputs), block(*inputs))


def test_a_compiled_call_writes_the_cache():
    def step(q, cache, lengths):
        return fastlm.paged_attention(q, cache[0], cache[1], None, lengths, k=q, v=q + 1)

    q, lengths = torch.randn(1, 1, 1, 8), torch.tensor([2])
    cache, expected = torch.zeros(2, 2, 1, 1, 4, 8)
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, cache, lengths), step(q, expected, lengths))
    assert cache.any() and torch.equal(cache, expected)


@only("triton")
@pytest.mark.parametrize("name", ["attention", "add_layer_norm", "cross_entropy"])
def test_triton_behind_the_operators(target, name, x):
    with Recorder() as recorder:
        actual = results(OPERATIONS[name], x.to(target.device), True)
    assert any("backward" in operator.name() for operator, _ in recorder.calls)
    with fastlm.backend("reference"):
        assert_close(actual, results(OPERATIONS[name], x, True))


def test_a_graph_trains_on_the_reference_where_its_kernels_decline(x, monkeypatch):
    def decline(*arguments):
        raise Declined("it is a test")

    function = OPERATIONS["attention"]
    expected = results(function, x, True)
    monkeypatch.setattr(backends.load("cpu"), "attention", decline)
    monkeypatch.setattr(backends.load("cpu"), "attention_backward", decline)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, x, True), expected)
    with fastlm.backend("reference"), pytest.raises(RuntimeError, match="cannot train attention"):
        results(compiled, x, True)


@pytest.mark.parametrize("mode", ["reentrant", "plain", "selective"])
def test_checkpointing_repeats_the_dropout(mode):
    saving = [torch.ops.fastlm.attention_with_stats.default]
    keywords = {"use_reentrant": mode == "reentrant"}
    if mode == "selective":
        keywords["context_fn"] = functools.partial(create_selective_checkpoint_contexts, saving)

    def gradient(wrap):
        torch.manual_seed(0)
        q = torch.randn(1, 2, 9, 8, requires_grad=True)
        wrap(lambda q: fastlm.attention(q.sin(), q, q, dropout_p=0.5).square(), q).sum().backward()
        return q.grad

    assert_close(gradient(functools.partial(checkpoint, **keywords)), gradient(lambda run, q: run(q)))


def test_the_flop_counter_sees_the_products():
    with FlopCounterMode(display=False) as counter:
        fastlm.linear(torch.ones(3, 5), torch.ones(7, 5))
    assert counter.get_total_flops() == 2 * 3 * 5 * 7


def _normalise(rows):
    return fastlm.softmax(fastlm.layer_norm(torch.stack(rows)))


def test_data_loader_workers_after_a_fork():
    rows = list(torch.randn(8, 256, 1024))
    expected = _normalise(rows)  # which starts this process's threads
    loader = torch.utils.data.DataLoader(
        rows, 4, num_workers=1, collate_fn=_normalise, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(torch.cat(list(loader)), expected)
