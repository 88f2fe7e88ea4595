"""A decoder's linear layers with what is fused around them. Shapes are rows x in features x weight rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Inputs, Limit, Setting, as_small_call, with_backward
from fastlm.ops.linear import fused_linear, pack
from fastlm.options import NormOptions

EPS = 1e-5

# From this many rows, arithmetic bounds a product, and not reading its weight.
MANY_ROWS = 128


class Layer(NamedTuple):
    name: str
    in_features: int
    weight_rows: int
    norm: bool = False
    gated: bool = False
    residual: bool = False


# Llama-3.2-1B's.
QKV = Layer("qkv", 2048, 3072, norm=True)
OUTPUT = Layer("output", 2048, 2048, residual=True)
GATE_UP = Layer("gate-up", 2048, 16384, norm=True, gated=True)
DOWN = Layer("down", 8192, 2048, residual=True)
HEAD = Layer("head", 2048, 128256, norm=True)


def linear_case(setting: Setting, layer: Layer, rows: int) -> Case:
    """`torch` composes the whole layer. On a GPU, `cuBLAS` is the bare product, and so does less."""
    many = rows >= MANY_ROWS
    rows = setting.size(rows, 16 if many else 2)
    width, weight_rows = setting.size(layer.in_features, 64), setting.size(layer.weight_rows, 128)

    def draw() -> Inputs:
        weight = setting.randn(weight_rows, width, std=width**-0.5)
        norm = NormOptions(setting.randn(width), None, EPS, center=False) if layer.norm else None
        residual = setting.randn(rows, weight_rows) if layer.residual else None
        return setting.randn(rows, width), weight, pack(weight, gated=layer.gated), norm, residual

    def ours(x: Tensor, _: Tensor, packed: Any, norm: NormOptions | None, residual: Tensor | None) -> Tensor:
        activation = "silu" if layer.gated else "identity"
        return fused_linear(x, packed, norm=norm, activation=activation, gated=layer.gated, residual=residual)

    def eager(x: Tensor, weight: Tensor, _: Any, norm: NormOptions | None, residual: Tensor | None) -> Tensor:
        y = F.linear(x if norm is None else F.rms_norm(x, (width,), norm.weight, EPS), weight)
        if layer.gated:
            gate, up = y.chunk(2, -1)
            y = F.silu(gate) * up
        return y if residual is None else y + residual

    contenders = setting.ours(Contender(ours)) | {"torch": Contender(eager)}
    if setting.table == "gpu":
        bare = Contender(lambda x, weight, *_: F.linear(x, weight), checked=False)
        contenders["cuBLAS" if setting.on_gpu else "BLAS"] = bare
    return Case(
        f"linear {layer.name} {rows}x{width}x{weight_rows}",
        setting.dtype,
        draw,
        contenders,
        Limit.ARITHMETIC if many else setting.streaming,
        lambda x, weight, packed, *_: 2 * rows * weight.numel() if many else packed.data.nbytes,
        gigabytes=2,
    )


def plain_case(setting: Setting, rows: int, width: int, weight_rows: int, backward: bool = False) -> Case:
    """The public function, on a weight that is not packed."""
    many = rows >= MANY_ROWS
    rows, width, weight_rows = setting.size(rows, 16), setting.size(width, 64), setting.size(weight_rows, 128)
    case = Case(
        f"linear plain {rows}x{width}x{weight_rows}",
        setting.dtype,
        lambda: (
            setting.randn(rows, width),
            setting.randn(weight_rows, width, std=width**-0.5),
            setting.randn(rows, weight_rows),
        ),
        setting.ours(Contender(lambda x, weight, _: fastlm.linear(x, weight)))
        | {"torch": Contender(lambda x, weight, _: F.linear(x, weight))},
        Limit.ARITHMETIC if many else setting.streaming,
        lambda x, weight, _: 2 * rows * weight.numel() if many else weight.nbytes,
    )
    return with_backward(case, leaves=2, work_factor=3, outputs_like=(2,)) if backward else case


def cpu_table(setting: Setting) -> Iterator[Case]:
    for rows in (1, 16, 512):
        yield linear_case(setting, OUTPUT, rows)
    yield linear_case(setting, GATE_UP, 1)
    yield plain_case(setting, 1, 2048, 2048)
    for backward in (False, True):
        yield plain_case(setting, 512, 768, 3072, backward)
        yield as_small_call(plain_case(setting, 1, 768, 64, backward))


def gpu_table(setting: Setting) -> Iterator[Case]:
    for layer, rows in itertools.product((QKV, OUTPUT, GATE_UP, DOWN, HEAD), (1, 8, 16)):
        yield linear_case(setting, layer, rows)
    yield as_small_call(linear_case(setting, OUTPUT, 1))
