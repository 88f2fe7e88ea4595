"""Every operation under higher derivatives, transforms, tracers, subclasses and autocast."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastlm
from tests.operations import OPERATIONS, assert_close, differentiable, every_operation
from tests.support import only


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
    assert all(callable(getattr(fastlm, name)) for name in fastlm.__all__ if name != "nn")
    assert not hasattr(fastlm, "nothing")


@pytest.mark.parametrize(
    "name", [name for name in fastlm.__all__ if name.islower() and name not in ("backend", "nn")]
)
def test_the_docstring_example_runs(name):
    example = getattr(fastlm, name).__doc__.split("Example:")[1]
    exec("\n".join(line.strip() for line in example.splitlines()), {"torch": torch, "fastlm": fastlm})
