"""Layer norm and RMS norm, alone and after the residual add. Shapes are rows x width."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastlm
from fastlm.bench.case import (
    Case,
    Contender,
    Inputs,
    Limit,
    Setting,
    as_small_call,
    swept_rows,
    with_backward,
)
from fastlm.bench.rivals import compiled_rival, openvino_rival

EPS = 1e-5
NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")


def norm_case(setting: Setting, name: str, rows: int, width: int, backward: bool = False) -> Case:
    rows, width = setting.size(rows, 8), setting.size(width, 96)
    ours = getattr(fastlm, name)
    theirs = getattr(F, name.removeprefix("add_"))
    streams = 2 if name.startswith("add_") else 1  # x, and perhaps the residual
    parameters = 2 if name.endswith("layer_norm") else 1

    def draw() -> Inputs:
        activations = [setting.randn(rows, width) for _ in range(streams)]
        return (*activations, *[setting.randn(width) for _ in range(parameters)])

    def eager(x: Tensor, *weights: Tensor) -> Tensor:
        return theirs(x, (width,), *weights, EPS)

    def eager_add(x: Tensor, residual: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return theirs(total, (width,), *weights, EPS), total

    def graph(ops: Any, *nodes: Any) -> Any:
        total = ops.add(*nodes[:2]) if streams == 2 else nodes[0]
        if parameters == 2:
            normed = ops.add(
                ops.multiply(ops.mvn(total, [-1], True, EPS, "inside_sqrt"), nodes[-2]), nodes[-1]
            )
        else:
            number = functools.partial(ops.constant, dtype=total.get_element_type())
            squares = ops.reduce_mean(ops.power(total, number(2.0)), [-1], keep_dims=True)
            scale = ops.power(ops.sqrt(ops.add(squares, number(EPS))), number(-1.0))
            normed = ops.multiply(nodes[-1], ops.multiply(total, scale))
        return (normed, total) if streams == 2 else normed

    composed = eager_add if streams == 2 else eager
    # Over 8,192 rows on the CPU, torch's bfloat16 gradients of the parameters are 7% from float64's.
    drifts = backward and name == "layer_norm" and setting.dtype == torch.bfloat16 and not setting.on_gpu
    case = Case(
        f"{name} {rows}x{width}",
        setting.dtype,
        draw,
        setting.ours(Contender(lambda *inputs: ours(*inputs, EPS)), also_forced=True)
        | {"torch": Contender(composed, inexact=(2, 3) if drifts and rows > 4096 else ())}
        | compiled_rival(setting, composed)
        | openvino_rival(setting, graph),
        Limit.COPY,
        lambda x, *_: 2 * streams * x.nbytes,
    )
    if not backward:
        return case
    # Backward reads what was normalised and each output's gradient, and writes one gradient.
    work_factor = (3 * streams + 2) / (2 * streams)
    return with_backward(
        case, leaves=streams + parameters, work_factor=work_factor, outputs_like=(0,) * streams
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    for name, (rows, width) in itertools.product(NORMS, ((512, 768), (256, 4096))):
        yield norm_case(setting, name, rows, width)
    for name in ("layer_norm", "add_rms_norm"):
        yield norm_case(setting, name, 512, 768, backward=True)
        for backward in (False, True):
            yield as_small_call(norm_case(setting, name, 1, 768, backward))


def sweep_table(setting: Setting) -> Iterator[Case]:
    for name in ("layer_norm", "add_rms_norm"):
        yield from swept_rows(name, functools.partial(norm_case, setting, name))


def gpu_table(setting: Setting) -> Iterator[Case]:
    for name, width, backward in itertools.product(NORMS, (768, 4096, 16384), (False, True)):
        yield norm_case(setting, name, 2**26 // width, width, backward=backward)
    yield as_small_call(norm_case(setting, "add_rms_norm", 1, 4096))
