"""Every Triton kernel compiles for every card, into code that can be fast. No GPU is needed."""

import re
from functools import partial

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fastlm.backends import triton as backend  # noqa: E402
from tests.triton_support import launches  # noqa: E402
from tests.triton_support.compiler import CARDS, compile_for  # noqa: E402
from tests.triton_support.launches import HALF, meta  # noqa: E402

pytestmark = pytest.mark.compiled

# GPT-2's vocabulary is odd, so that most of its rows are misaligned.
MAIN_SHAPES = {
    "rms norm with residual": partial(launches.norm, 4096, center=False, residual_dtype=HALF),
    "wide layer norm": partial(launches.norm, 32768),
    "softmax": partial(launches.softmax, 4096),
    "wide softmax": partial(launches.softmax, 50257),
    "cross-entropy": partial(launches.cross_entropy, 50257),
    "sample": partial(launches.sample, 128256, torch.float32),
    "gated activation": partial(launches.gated_activation, 14336),
    "rotary": partial(launches.rotary, 128),
    "cache append": partial(launches.cache_append, 128),
    "causal attention": partial(launches.attention, 128, right=0),
}

# The kernels and branches that those leave out. The interpreter accepts code that the compiler does not.
VARIANTS = {
    "layer norm": partial(launches.norm, 768, torch.float32),
    "norm of one column": partial(launches.norm, 1, torch.float16),
    "widest norm on chip": partial(launches.norm, 8192, residual_dtype=torch.float32),
    "log-softmax": partial(launches.softmax, 1, torch.float16, log=True, per_row=True),
    "wide log-softmax": partial(launches.softmax, 262144, torch.float32, log=True, per_row=True),
    "smoothed cross-entropy": partial(launches.cross_entropy, 10, torch.float32, smoothing=0.1),
    "sample with options by row": partial(launches.sample, 50257, per_row=True),
    "probabilities of one token": partial(launches.sampling_probs, 1, torch.float16),
    "gelu": partial(launches.gated_activation, 3072, "gelu"),
    "tanh gelu": partial(launches.gated_activation, 3072, "gelu_tanh"),
    "relu": partial(launches.gated_activation, 1, "relu"),
    "interleaved rotary": partial(launches.rotary, 2, interleaved=True),
    "plain cache append": partial(launches.cache_append, 80, paged=False, rotate=False),
    "attention with every option": partial(launches.attention_with_every_option, 64),
    "packed attention": partial(launches.packed_attention, 32),
    "paged decoding": partial(launches.paged_decode, 128),
}


def compiled(architecture, call):
    """The launches of this call, which has raised if one exceeds the card's shared memory or grid."""
    with compile_for(architecture) as seen:
        call()
    assert seen
    return seen


def assert_lean(launch):
    assert launch.spills == 0, f"{launch.name} spills {launch.spills} bytes a thread"
    assert launch.loads_128_bits, f"{launch.name} has no 128-bit load"


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("case", MAIN_SHAPES)
def test_main_shapes_are_lean(case, architecture):
    for launch in compiled(architecture, MAIN_SHAPES[case]):
        assert_lean(launch)


@pytest.mark.parametrize("case", VARIANTS)
def test_variants_fit_a_consumer_card(case):
    for launch in compiled("sm_86", VARIANTS[case]):
        assert launch.shared <= 99 * 1024


def test_every_kernel_of_the_back_end_is_compiled(monkeypatch):
    called = set()
    for name in backend.KERNELS:
        monkeypatch.setattr(backend, name, lambda *arguments, name=name: called.add(name))
    for call in (MAIN_SHAPES | VARIANTS).values():
        call()
    assert called == set(backend.KERNELS)


@pytest.mark.parametrize(
    ("architecture", "instruction"),
    [("sm_80", "HMMA"), ("sm_86", "HMMA"), ("sm_90", "HGMMA"), ("sm_100", "UTCHMMA"), ("gfx942", "v_mfma")],
)
def test_attention_runs_on_the_tensor_cores(architecture, instruction):
    for launch in compiled(architecture, MAIN_SHAPES["causal attention"]):
        assert instruction in launch.sass, launch.name


def test_norm_backward_fetches_ahead_and_uses_no_atomics():
    _, backward, parameters = compiled("sm_90", MAIN_SHAPES["rms norm with residual"])
    assert "LDGSTS" in backward.sass
    assert not re.search(r"\b(ATOMG?|REDG?)\.", backward.sass + parameters.sass)


def test_tiny_temperatures_are_not_flushed_to_zero():
    for case in ("softmax", "sample"):
        for launch in compiled("sm_90", MAIN_SHAPES[case]):
            assert not re.search(r"\b(setp|mul|div|min)\.\S*ftz", launch.stage("ptx").read_text())


def test_a_generation_loop_compiles_once():
    with compile_for("sm_90") as seen:
        for step in (0, 1, 2, 16):
            options = launches.SamplingOptions(1 + step, 1 + step, 1, 0, seed=step, offset=step)
            backend.sample(
                meta(1 + step, 128256, dtype=torch.float32), meta(1 + step, dtype=torch.int64), options
            )
    assert len({launch.metadata.hash for launch in seen}) == 1


# Planted faults: the checks above must be able to fail.


@triton.jit
def centre_kernel(x, stride, COLUMNS: tl.constexpr):
    pointers = x + tl.program_id(0) * stride + tl.arange(0, COLUMNS)
    values = tl.load(pointers)
    tl.store(pointers, values - tl.sum(values))


@triton.jit
def square_kernel(x, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    side = tl.arange(0, SIZE)
    depth = tl.arange(0, DEPTH)
    left = tl.load(x + side[:, None] * DEPTH + depth[None, :])
    right = tl.load(x + depth[:, None] * SIZE + side[None, :])
    tl.store(x + side[:, None] * SIZE + side[None, :], tl.dot(left, right))


def centre(architecture="sm_90", grid=(8,), stride=1024, columns=1024, **options):
    x = meta(8, stride, dtype=torch.float32)
    return compiled(architecture, lambda: centre_kernel[grid](x, stride, columns, **options))[0]


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_a_sound_kernel_passes(architecture):
    assert_lean(centre(architecture))


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_a_planted_spill_is_caught(architecture):
    with pytest.raises(AssertionError, match="spills"):
        assert_lean(centre(architecture, columns=1 << 17, num_warps=16))


def test_planted_misalignment_is_caught():
    with pytest.raises(AssertionError, match="no 128-bit load"):
        assert_lean(centre(stride=1025))


def test_a_planted_grid_is_caught():
    with pytest.raises(RuntimeError, match="the limits are"):
        centre(grid=(1, 65536))


def test_a_planted_excess_of_shared_memory_is_caught():
    def square():
        square_kernel[(1,)](meta(64, 512), 64, 512, num_warps=8)

    assert "HGMMA" in compiled("sm_90", square)[0].sass
    with pytest.raises(triton.OutOfResources, match="shared memory"):
        compiled("sm_86", square)
