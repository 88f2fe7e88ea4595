"""`patch` and `unpatch` on torch.nn models, and what they keep."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import fastlm
from tests.support import watch_kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def transformer():
    torch.manual_seed(0)
    return nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True)


def run(model):
    x = torch.arange(2 * 5 * 16.0).view(2, 5, 16).sin().to(next(model.parameters()).dtype)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    with watch_kernels(force=True) as kernels:
        out = model(x, x, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
    return out, kernels


@pytest.mark.parametrize("training", [True, False])
def test_one_model_is_patched_and_the_undo_is_complete(training):
    model, other = transformer().train(training), transformer().train(training)
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    with torch.set_grad_enabled(training):
        expected, _ = run(model)
        report = fastlm.patch(model)
        actual, kernels = run(model)
        assert {"attention", "norm"} <= kernels and not run(other)[1] and not report.left
        torch.testing.assert_close(actual, expected)
        assert set(fastlm.patch(model).replaced) == set(report.replaced)
        fastlm.unpatch(model)
        assert torch.equal(run(model)[0], expected)
    assert [(type(module), vars(module)) for module in model.modules()] == before


def test_parameters_ties_hooks_and_the_random_state_stay():
    model = nn.Sequential(nn.Linear(8, 8), Scaled(8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    calls = []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    parameters, state, random = (
        list(model.parameters()),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    assert len(fastlm.patch(model).replaced) == 3
    assert torch.equal(torch.get_rng_state(), random) and not calls
    assert all(
        old is new and new.grad is None for old, new in zip(parameters, model.parameters(), strict=True)
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model(torch.ones(2, 8))
    assert calls == [1]


def test_a_patched_model_is_copied_pickled_moved_trained_and_freed():
    model, plain = transformer(), transformer()
    fastlm.patch(model)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), copy.deepcopy(model).bfloat16()):
        assert "attention" in run(twin)[1]
        fastlm.unpatch(twin)
        assert not run(twin)[1]
    for each in (model, plain):
        optimiser = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            run(each)[0].sin().mean().backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    gc.disable()
    try:
        weight = weakref.ref(model.encoder.norm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


class Scaled(nn.Module):
    """Its formula is its `norm`."""

    def __init__(self, width, norm=None):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-6
        self.norm = norm or (lambda self, x: functional.rms_norm(x, x.shape[-1:], self.weight, self.eps))

    def forward(self, x):
        return self.norm(self, x)


Scaled.__name__ = "OwnRMSNorm"


def inverse_size(self, x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


FORMULAS = {
    "rms_norm": lambda self, x: x * inverse_size(self, x) * self.weight,
    "rms_norm with 1 + weight": lambda self, x: x * inverse_size(self, x) * (1 + self.weight),
    "layer_norm": lambda self, x: functional.layer_norm(x, x.shape[-1:], self.weight, None, self.eps),
}
NEAR_MISSES = {
    "epsilon outside the root": lambda self, x: (
        x / (x.square().mean(-1, True).sqrt() + self.eps) * self.weight
    ),
    "another epsilon": lambda self, x: functional.rms_norm(x, x.shape[-1:], self.weight, 2 * self.eps),
    "a squared weight": lambda self, x: x * inverse_size(self, x) * self.weight**2,
    "a detached size": lambda self, x: x * inverse_size(self, x).detach() * self.weight,
    "a clamp": lambda self, x: FORMULAS["rms_norm"](self, x.clamp(-500, 500)),
    "dropout": lambda self, x: functional.dropout(FORMULAS["rms_norm"](self, x), 0.1, self.training),
    "a float32 result": lambda self, x: FORMULAS["rms_norm"](self, x).float(),
    "channels first": lambda self, x: FORMULAS["rms_norm"](self, x.movedim(1, -1)).movedim(-1, 1),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_norm_is_known_by_what_it_computes(name):
    module, x = Scaled(24, FORMULAS[name]), torch.randn(3, 24)
    expected, mixed = module(x), module(x.bfloat16())
    with torch.inference_mode(), torch.autocast("cpu"):
        assert fastlm.patch(module).replaced == {"": name}
    with watch_kernels(force=True) as kernels:
        torch.testing.assert_close(module(x), expected)
    assert kernels == {"norm"} and torch.equal(module(x.bfloat16()), mixed)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_norm_that_differs_is_left(name):
    module = Scaled(24, NEAR_MISSES[name]).eval()
    assert fastlm.patch(module).left == {"": "it computes something that fastlm does not"}
    assert type(module) is Scaled


def test_an_activation_with_a_setting_is_left():
    class Swish(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(getattr(self, "beta", 1) * x)

    fixed, scheduled = Swish(), Swish()
    scheduled.beta = 1
    report = fastlm.patch(nn.Sequential(fixed, scheduled))
    assert (report.replaced, report.left) == ({"0": "silu"}, {"1": "it has a setting of its own, beta"})


def test_the_report_says_what_was_left_and_why():
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Doubled(4), nn.Linear(4, 4), nn.Softmax(-1), fastlm.nn.GELU(), nn.Linear(4, 4))
    model[1].forward = torch.sin
    model[2].temperature = 3.0
    assert str(fastlm.patch(model)).splitlines() == [
        "fastlm replaced 1 module",
        "     1 Linear: fastlm.nn.Linear",
        "fastlm left 4 modules",
        "     1 Doubled: it overrides the forward of torch.nn.LayerNorm",
        "     1 Linear: its forward was replaced on the instance; patch before doing that",
        "     1 Softmax: it has a temperature of its own",
        "     1 GELU: it is fastlm's already",
    ]
    with pytest.raises(TypeError, match="model is a str"):
        fastlm.patch("gpt2")


@pytest.mark.parametrize("patch_first", [True, False])
def test_parametrizations_come_and_go(patch_first):
    module, x = nn.LayerNorm(4), torch.randn(3, 4)
    steps = [fastlm.patch, lambda module: parametrize.register_parametrization(module, "weight", nn.Tanh())]
    for step in steps if patch_first else reversed(steps):
        step(module)
    expected = functional.layer_norm(x, [4], torch.ones(4).tanh())
    torch.testing.assert_close(copy.deepcopy(module)(x), expected)
    if not patch_first:
        parametrize.remove_parametrizations(module, "weight")
    fastlm.unpatch(module)
    if patch_first:
        parametrize.remove_parametrizations(module, "weight")
    assert type(module) is nn.LayerNorm and torch.equal(module(x), expected)
