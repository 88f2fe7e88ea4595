"""One usual case of each operation against torch alone, in under a minute."""

from collections.abc import Iterator

from fastlm.bench.case import Case, Setting
from fastlm.bench.cases import (
    attention,
    cross_entropy,
    gated_activation,
    linear,
    norm,
    paged_attention,
    rotary,
    sampling,
    softmax,
)
from fastlm.bench.cases.attention import Shape


def quick_table(setting: Setting) -> Iterator[Case]:
    times = 16 if setting.on_gpu else 1
    shape = Shape(times, 12, 1024, 64)
    yield attention.dense_case(setting, shape, causal=True)
    yield attention.dense_case(setting, shape, causal=True, backward=True)
    yield attention.masked_case(setting, attention.padded, Shape(4 * times, 12, 512, 64))
    yield attention.masked_case(setting, attention.window, Shape(times, 8, 2048, 64))
    yield paged_attention.decode_case(setting, times, 8192, paged=False)
    for name in ("layer_norm", "add_rms_norm"):
        yield norm.norm_case(setting, name, 512 * times, 768)
    yield softmax.softmax_case(setting, 256 * times, 4096, temperature=0.8)
    yield sampling.sampling_case(setting, times, 50257, "flat")
    yield cross_entropy.logits_case(setting, 128 * times, 50257, backward=True)
    yield rotary.rotary_case(setting, times, 256)
    yield gated_activation.gated_case(setting, 512 * times, 1536)
    if not setting.on_gpu:  # where it is cuBLAS on both sides
        yield linear.plain_case(setting, 1, 2048, 2048)
        yield linear.plain_case(setting, 512, 768, 3072)
