"""Every operation under higher derivatives, transforms, tracers, subclasses and autocast."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastlm
from tests.support import only


def _attention(x):
    q = x.view(1, 2, 2, 8)
    return fastlm.attention(q, q, q, causal=True, bias=q[..., :2], sinks=x[0, :2])


def _varlen_attention(x):
    q = x.view(4, 1, 8)
    starts = torch.tensor([0, 1, 4], device=x.device)
    return fastlm.varlen_attention(q, q, q, starts, starts, max_seqlen_q=3, max_seqlen_k=3)


def _rotary(x):
    angles = torch.arange(16.0, device=x.device).view(4, 4)
    return fastlm.rotary(x.view(1, 1, 4, 8), angles.cos(), angles.sin())


def _paged_attention(x):
    cache = x.view(1, 1, 4, 8).clone()
    q = x[:1].view(1, 1, 1, 8)
    return fastlm.paged_attention(q, cache, cache.clone(), None, torch.tensor([3], device=x.device), k=q, v=q)


# Functions of one [4,8] tensor, which each uses for as many arguments as it can.
DIFFERENTIABLE = {
    "attention": _attention,
    "varlen_attention": _varlen_attention,
    "rms_norm": lambda x: fastlm.rms_norm(x, x[0]),
    "add_layer_norm": lambda x: torch.cat(fastlm.add_layer_norm(x, x.flip(0), x[0], x[1])),
    "softmax": lambda x: fastlm.softmax(x, temperature=x[:, 0].exp() + 1),
    "log_softmax": lambda x: fastlm.log_softmax(x, temperature=0.7),
    "cross_entropy": lambda x: fastlm.cross_entropy(x, torch.arange(4, device=x.device)),
    "linear_cross_entropy": lambda x: fastlm.linear_cross_entropy(x, x / 8, torch.arange(4, device=x.device)),
    "rotary": _rotary,
    "gated_activation": lambda x: fastlm.gated_activation(x, x),
    "linear": lambda x: fastlm.linear(x, x, x[0, :4]),
}
OPERATIONS = DIFFERENTIABLE | {
    "paged_attention": _paged_attention,
    "sampling_probs": lambda x: fastlm.sampling_probs(x, top_k=5, top_p=0.9),
    "sample": lambda x: fastlm.sample(x, top_p=0.9, seed=1, offset=2),
}
differentiable = pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
every_operation = pytest.mark.parametrize("function", OPERATIONS.values(), ids=OPERATIONS)


@pytest.fixture
def x():
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False, check_device=False)


@differentiable
def test_float64_derivatives_match_finite_differences(function, x):
    x = x.double().requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def _derivatives(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    (first,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    grads = torch.stack([out.detach(), out.detach().cos()])
    batched = torch.autograd.grad(out, x, grads, retain_graph=True, is_grads_batched=True)
    return first, batched, torch.autograd.grad(first.square().sum(), x)


@only("triton")
@differentiable
def test_second_and_batched_derivatives_after_a_kernel(target, function, x):
    actual = _derivatives(function, x.to(target.device))
    with fastlm.backend("reference"):
        assert_close(actual, _derivatives(function, x.double()))


@only("triton")
@differentiable
def test_checkpointing_and_writing_to_the_result(target, function, x):
    x = x.to(target.device).requires_grad_()

    # On a GPU the recomputation runs in autograd's thread, where no back end is forced.
    def forced(x):
        with fastlm.backend(target.backend):
            return function(x)

    (expected,) = torch.autograd.grad(function(x).square().sum(), x)
    (actual,) = torch.autograd.grad(checkpoint(forced, x, use_reentrant=False).square().sum(), x)
    assert torch.equal(actual, expected)
    assert function(x).mul_(2).requires_grad


@differentiable
def test_torch_func_and_forward_mode(function, x):
    jacobian = torch.autograd.functional.jacobian(function, x.double())
    assert_close(torch.func.jacrev(function)(x), jacobian)
    assert_close(torch.func.vmap(function)(torch.stack([x, -x]))[1], function(-x))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
    assert_close(tangent, (jacobian * x).sum((-2, -1)))


@every_operation
def test_compile_traces_one_graph(function, x):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), function(x))
    if function in DIFFERENTIABLE.values():
        x.requires_grad_()
        assert_close(*(torch.autograd.grad(run(x).sin().sum(), x) for run in (compiled, function)))


@every_operation
def test_meta_tensors(function, x):
    out, expected = function(x.to("meta")), function(x)
    assert out.is_meta and out.shape == expected.shape and out.dtype == expected.dtype


class Tagged(torch.Tensor):
    pass


@every_operation
def test_subclasses_and_inference_mode(function, x):
    out = function(x.as_subclass(Tagged))
    assert type(out) is Tagged
    with torch.inference_mode():
        assert_close(out.as_subclass(torch.Tensor), function(x.clone()))


@pytest.mark.parametrize(
    "name", ["attention", "varlen_attention", "linear", "rms_norm", "log_softmax", "linear_cross_entropy"]
)
def test_autocast_narrows_the_products_alone(name, x):
    narrowed = "attention" in name or "linear" in name
    with torch.autocast("cpu", torch.bfloat16):
        out = OPERATIONS[name](x.requires_grad_())
    expected = OPERATIONS[name](x.bfloat16() if narrowed else x)
    assert out.dtype == expected.dtype
    torch.testing.assert_close(out, expected, atol=2e-2, rtol=0)
    out.sum().backward()
    assert x.grad.dtype == torch.float32


def test_a_forced_back_end_never_falls_to_the_reference(x):
    with fastlm.backend("cpu"):
        for given in (x.double(), x.as_subclass(Tagged)):
            with pytest.raises(RuntimeError, match="the cpu back end cannot serve"):
                fastlm.softmax(given)
        q = torch.ones(1, 1, 2, 8)
        with pytest.raises(RuntimeError, match="alibi_slopes needs a gradient"):
            fastlm.attention(q, q, q, alibi_slopes=torch.ones(1, requires_grad=True))


def test_importing_loads_nothing_but_torch():
    heavy = (
        "triton",
        "tokenizers",
        "safetensors",
        "huggingface_hub",
        "jinja2",
        "transformers",
        "fastlm.models",
    )
    script = "import sys, torch; old = set(sys.modules); import fastlm; "
    script += f"print(set({heavy}) & (set(sys.modules) - old))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_every_public_name_resolves():
    assert all(callable(getattr(fastlm, name)) for name in fastlm.__all__)
    assert not hasattr(fastlm, "nothing")


@pytest.mark.parametrize("name", [name for name in fastlm.__all__ if name.islower() and name != "backend"])
def test_the_docstring_example_runs(name):
    example = getattr(fastlm, name).__doc__.split("Example:")[1]
    exec("\n".join(line.strip() for line in example.splitlines()), {"torch": torch, "fastlm": fastlm})
