"""fastlm.nn against torch.nn."""

import contextlib
import copy
import inspect
import itertools
import math
import pickle
from unittest import mock

import pytest
import torch
from torch.nn import functional as theirs
from torch.utils._pytree import tree_leaves, tree_map_only

import fastlm
from fastlm.nn import functional as ours
from fastlm.ops import dispatch
from fastlm.validation import assert_accurate
from tests.support import watch_kernels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# By torch's name for its samples: our function, and a kernel that some of them must reach.
SAMPLED = {
    "nn.functional.scaled_dot_product_attention": (ours.scaled_dot_product_attention, "attention"),
    "nn.functional.layer_norm": (ours.layer_norm, "norm"),
    "nn.functional.rms_norm": (ours.rms_norm, "norm"),
    "softmax": (ours.softmax, "softmax"),
    "log_softmax": (ours.log_softmax, "softmax"),
    "nn.functional.cross_entropy": (ours.cross_entropy, "cross_entropy"),
    "nn.functional.linear_cross_entropy": (ours.linear_cross_entropy, "cross_entropy"),
    "nn.functional.linear": (ours.linear, "matmul"),
}


def with_gradients(function, arguments, dtype, parameters=()):
    """The floating results, then the gradients of every input that asks for one."""
    seen = {}

    def leaf(tensor):
        if not tensor.is_floating_point():
            return tensor
        return seen.setdefault(id(tensor), tensor.detach().to(dtype).requires_grad_(tensor.requires_grad))

    args, kwargs = tree_map_only(torch.Tensor, leaf, arguments)
    outputs = [out for out in tree_leaves(function(*args, **kwargs)) if out is not None]
    leaves = [*(tensor for tensor in seen.values() if tensor.requires_grad), *parameters]
    if not outputs[0].requires_grad:
        return outputs
    total = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
    return [*outputs, *torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True)]


@contextlib.contextmanager
def explicit_attention():
    """The formula in the inputs' own dtype, by which the accuracy rule measures."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


def compare_on_sample(function, original, sample, dtype):
    """For each result: ours, the exact one and torch's."""
    args, kwargs = (sample.input, *sample.args), dict(sample.kwargs)
    if function is ours.scaled_dot_product_attention:
        assert function(*args, **kwargs).isfinite().all()
        kwargs["dropout_p"] = 0.0
        # The samples reach 9, where a row's weights are one-hot and its true gradients are below rounding.
        args = tuple(x / 4 for x in args)
    # Samples this small would otherwise go to torch. Some need the reference, so cannot be forced.
    never_small = mock.patch.object(dispatch, "is_small", return_value=False)
    with fastlm.backend("cpu") if function is ours.linear else never_small:
        actual = with_gradients(function, (args, kwargs), dtype)
    with explicit_attention():
        plain = with_gradients(original, (args, kwargs), dtype)
    if function is ours.rms_norm and kwargs.get("eps") is None:
        kwargs["eps"] = torch.finfo(torch.float32).eps
    kwargs.pop("options", None)
    exact = with_gradients(original, (args, kwargs), torch.float64)
    for results in zip(actual, exact, plain, strict=True):
        assert results[0].dtype == results[2].dtype and torch.equal(results[0].isnan(), results[1].isnan())
        yield [x.nan_to_num(0, math.inf, -math.inf) for x in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SAMPLED)
def test_torchs_own_samples(name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    function, kernel = SAMPLED[name]
    infos = [info for info in op_db if info.name == name]
    if not infos:
        pytest.skip("this torch has no such function")
    with watch_kernels() as kernels:
        results = [
            each
            for info in infos
            for sample in info.sample_inputs("cpu", dtype, requires_grad=True)
            for each in compare_on_sample(function, info.op, sample, dtype)
        ]
    assert kernel in kernels
    if dtype == torch.bfloat16:
        # On a handful of numbers, torch's own error is luck. So all are judged at once, each at its own size.
        sizes = [
            2 ** exact.nan_to_num(0, 0, 0).abs().max().clamp(min=1).log2().ceil().item()
            if exact.numel()
            else 1
            for _, exact, _ in results
        ]
        results = [
            [
                torch.cat([x.flatten() / size for x, size in zip(column, sizes, strict=True)])
                for column in zip(*results, strict=True)
            ]
        ]
    for each in results:
        assert_accurate(*each)


@pytest.mark.parametrize("name", ours.__all__)
def test_functions_have_torchs_parameters(name):
    def parameters(function):
        return [
            (each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()
        ]

    if inspect.isfunction(getattr(theirs, name, None)):
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))
    elif hasattr(theirs, name):
        schema = getattr(torch.ops.aten, name).default._schema
        expected = [each.name.replace("self", "input") for each in schema.arguments]
        assert [each[0] for each in parameters(getattr(ours, name))] == expected


def test_other_names_are_torchs():
    assert fastlm.nn.Embedding is torch.nn.Embedding and ours.dropout is theirs.dropout
    assert not hasattr(fastlm.nn, "Nothing") and not hasattr(ours, "nothing")


def normal(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_like(make, arguments, kernel, train=False):
    """make(nn) builds the module from either library."""
    modules = []
    for library in (fastlm.nn, torch.nn):
        torch.manual_seed(0)
        modules.append(make(library).train(train))
    assert isinstance(modules[0], type(modules[1]))
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    for first, second in zip(modules[0].parameters(), modules[1].parameters(), strict=True):
        second.data.copy_(first.data.add_(0.1 * torch.randn_like(first)))
    modules[0] = pickle.loads(pickle.dumps(modules[0]))
    with watch_kernels(force=True) as kernels:
        actual = with_gradients(modules[0], arguments, torch.float32, list(modules[0].parameters()))
    expected = with_gradients(modules[1].double(), arguments, torch.float64, list(modules[1].parameters()))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_dtype=False)
    assert kernel in kernels


@pytest.mark.parametrize(
    ("make", "kernel"),
    [
        (lambda nn: nn.LayerNorm(40), "norm"),
        (lambda nn: nn.LayerNorm((50, 40), bias=False), "norm"),
        (lambda nn: nn.RMSNorm(40, eps=0.1, elementwise_affine=False), "norm"),
        (lambda nn: nn.Softmax(-1), "softmax"),
        (lambda nn: nn.LogSoftmax(2), "softmax"),
        (lambda nn: nn.Linear(40, 300), "matmul"),
        (lambda nn: nn.GELU(), "gated_activation_backward"),
        (lambda nn: nn.GELU("tanh"), "gated_activation_backward"),
        (lambda nn: nn.SiLU(), "gated_activation_backward"),
    ],
)
def test_modules_of_one_input(make, kernel):
    assert_like(make, ((normal(3, 50, 40),), {}), kernel)


def test_the_loss_module():
    arguments = ((normal(6, 9, 2), torch.randint(9, (6, 2))), {})
    assert_like(lambda nn: nn.CrossEntropyLoss(torch.rand(9), ignore_index=3), arguments, "cross_entropy")


@pytest.mark.parametrize("dim", [0, -1])
def test_temperature(dim):
    x = torch.randn(5, 7)
    torch.testing.assert_close(fastlm.nn.Softmax(dim, temperature=0.5)(x), (2 * x).softmax(dim))
    torch.testing.assert_close(fastlm.nn.LogSoftmax(dim, temperature=2)(x), (x / 2).log_softmax(dim))
    with pytest.raises(ValueError, match="temperature is 0"):
        fastlm.nn.Softmax(dim, temperature=0)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask", "options"),
    [
        ((5, 8), (7, 8), (7, 3), (7,), {}),
        ((2, 3, 4, 5, 8), (3, 1, 7, 8), (2, 1, 4, 7, 8), (2, 1, 1, 5, 7), {}),
        ((2, 4, 5, 8), (1, 4, 7, 8), (1, 4, 7, 8), (2, 1, 1, 7), {}),
        ((2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (3, 5, 7), {}),
        ((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8), None, {"enable_gqa": True}),
        ((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), None, {"enable_gqa": True, "is_causal": True}),
        ((2, 2, 9, 8), (2, 2, 4, 8), (2, 2, 4, 8), None, {"is_causal": True, "scale": 0.1}),
    ],
)
@pytest.mark.parametrize("boolean", [False, True])
def test_attention_broadcasts_as_torchs_does(query, key, value, mask, options, boolean):
    mask = mask and (torch.randn(mask) > -1 if boolean else normal(*mask))
    arguments = ((normal(*query), normal(*key), normal(*value), mask), options)
    with fastlm.backend("cpu"):
        actual = with_gradients(ours.scaled_dot_product_attention, arguments, torch.float32)
    expected = with_gradients(theirs.scaled_dot_product_attention, arguments, torch.float64)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, check_dtype=False)


def test_causal_starts_at_the_first_key():
    q, k, v = torch.zeros(1, 1), torch.zeros(3, 1), torch.tensor([[1.0], [2.0], [6.0]])
    assert ours.scaled_dot_product_attention(q, k, v, is_causal=True).item() == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 6, "vdim": 10, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=["plain", "other-sizes", "extra-keys"],
)
@pytest.mark.parametrize("layout", ["batch-first", "length-first", "unbatched"])
def test_multihead_attention(options, layout):
    def sequence(length, width):
        return normal(*{"batch-first": (3, length), "length-first": (length, 3)}.get(layout, [length]), width)

    batch = 1 if layout == "unbatched" else 3
    hidden = torch.arange(7) >= torch.tensor([[5], [7], [1]])[:batch]
    paddings = [None, hidden.squeeze(0), torch.randn(batch, 7).squeeze(0)]
    masks = [None, torch.ones(5, 7, dtype=torch.bool).triu(1), normal(2 * batch, 5, 7)]
    inputs = (sequence(5, 8), sequence(7, options.get("kdim", 8)), sequence(7, options.get("vdim", 8)))
    for padding, mask, weights in itertools.product(paddings, masks, (False, True)):
        keywords = {"key_padding_mask": padding, "attn_mask": mask, "need_weights": weights}
        keywords |= {"average_attn_weights": mask is None, "is_causal": mask is masks[1]}
        assert_like(
            lambda nn: nn.MultiheadAttention(8, 2, batch_first=layout == "batch-first", **options),
            (inputs, keywords),
            "softmax" if weights else "attention",
        )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("floating", [False, True])
def test_padding_and_a_wholly_padded_sequence(need_weights, floating):
    module = fastlm.nn.MultiheadAttention(8, 2, batch_first=True).eval()
    module.out_proj.bias.data.fill_(0.5)
    x = normal(2, 4, 8)
    hidden = torch.tensor([[False, False, False, True], [True] * 4])
    padding = torch.zeros(2, 4).masked_fill(hidden, -math.inf) if floating else hidden
    out, weights = module(x, x, x, padding, need_weights)
    assert (out[1] == 0.5).all() and (weights is None or not weights[1].any())
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), [x, *module.parameters()]))
    with torch.no_grad():
        poisoned = x.masked_fill(hidden.unsqueeze(2), math.nan)
        torch.testing.assert_close(module(x, poisoned, poisoned, padding, need_weights)[0], out)
        torch.testing.assert_close(module(x, x, x, padding, need_weights)[0], out)


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_drops_weights_only_in_training(need_weights):
    module, x = fastlm.nn.MultiheadAttention(8, 2, dropout=0.5), torch.randn(9, 2, 8)
    for training in (True, False):
        first, second = (module.train(training)(x, x, x, need_weights=need_weights)[0] for _ in range(2))
        assert torch.equal(first, second) != training


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key_padding_mask": torch.zeros(5, 3, dtype=torch.bool)}, "key_padding_mask has shape"),
        ({"attn_mask": torch.zeros(3, 5, 5)}, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(5, 5, dtype=torch.int64)}, "attn_mask has dtype"),
        ({"is_causal": True}, "only a hint"),
    ],
)
def test_a_wrong_mask_is_named(keywords, message):
    x = torch.zeros(5, 3, 8)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fastlm.nn.MultiheadAttention(8, 2)(x, x, x, **keywords)


@pytest.mark.parametrize("norm_first", [False, True])
def test_layers(norm_first):
    options = {"dropout": 0.0, "norm_first": norm_first, "batch_first": norm_first, "activation": "gelu"}
    x, memory, causal = normal(4, 4, 8), normal(4, 4, 8), torch.ones(4, 4, dtype=torch.bool).triu(1)
    arguments = ((x, causal, causal), {})
    assert_like(lambda nn: nn.TransformerEncoderLayer(8, 2, 16, **options), arguments, "attention", True)
    arguments = ((x, memory, causal), {"memory_key_padding_mask": causal, "tgt_is_causal": True})
    assert_like(lambda nn: nn.TransformerDecoderLayer(8, 2, 16, **options), arguments, "attention", True)


@torch.no_grad()
def test_torchs_encoder_hands_our_layers_a_nested_batch():
    encoder = torch.nn.TransformerEncoder(fastlm.nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    plain = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), 2).eval()
    plain.load_state_dict(encoder.state_dict())
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [3]])
    with watch_kernels(force=True) as kernels:
        out = encoder(x, src_key_padding_mask=padding)
    assert kernels == {"attention", "norm", "matmul"}
    torch.testing.assert_close(out, plain(x, src_key_padding_mask=padding))


@torch.no_grad()
def test_a_norm_inside_torchs_layer_is_not_skipped():
    layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    layer.norm1 = copy.deepcopy(fastlm.nn.LayerNorm(8))
    with watch_kernels(force=True) as kernels:
        layer(torch.randn(2, 3, 8))
    assert kernels == {"norm"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_torchs_dtypes(dtype):
    x, weight = torch.randn(4, 8, dtype=dtype), torch.randn(8, 8)
    calls = [
        lambda F: F.layer_norm(x, [8], weight[0], weight[1]),
        lambda F: F.rms_norm(x, [8], weight[0]),
        lambda F: F.softmax(x, -1),
        lambda F: F.linear(x, weight),
        lambda F: F.cross_entropy(x, torch.arange(4)),
        lambda F: F.scaled_dot_product_attention(x, weight, weight, x.half()),
    ]
    with torch.autocast("cpu", torch.bfloat16):
        for call in calls:
            torch.testing.assert_close(call(ours), call(theirs), atol=0.05, rtol=0.05)


def test_tensors_as_options_and_sparse_inputs():
    x, half = torch.randn(4, 8), torch.tensor(0.5)
    calls = [
        lambda F: F.layer_norm(x, [8], eps=half),
        lambda F: F.cross_entropy(x, torch.arange(4), label_smoothing=half),
        lambda F: F.scaled_dot_product_attention(x, x, x, scale=half),
        lambda F: F.linear(x.to_sparse_csr(), x),
        lambda F: F.gelu(x.repeat(99, 99).T).stride(),
    ]
    for call in calls:
        torch.testing.assert_close(call(ours), call(theirs))


def test_a_layer_compiles_whole():
    layer = fastlm.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[5], [2], [0]])
    torch.compiler.reset()
    with watch_kernels(force=True) as kernels:
        out = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x, None, padding)
    assert "attention" in kernels
    torch.testing.assert_close(out, layer(x, None, padding))


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
@pytest.mark.parametrize(("rows", "ours_runs"), [(4, False), (700, True)])
def test_only_a_small_call_is_left_to_torch(name, rows, ours_runs):
    arguments = (torch.randn(rows, 100), torch.randint(100, (rows,)) if name == "cross_entropy" else -1)
    with watch_kernels() as kernels:
        torch.testing.assert_close(getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments))
    assert bool(kernels) == ours_runs
