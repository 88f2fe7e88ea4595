"""Layer norm and RMS norm, alone and after the residual add. Shapes are rows x width."""

import itertools
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

import fastlm
from bench.case import Case, Contender, Inputs, Limit, Setting, as_small_call, with_backward

EPS = 1e-5
NORMS = ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")


def norm_case(setting: Setting, name: str, rows: int, width: int, *, backward: bool = False) -> Case:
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

    case = Case(
        f"{name} {rows}x{width}",
        setting.dtype,
        draw,
        setting.ours(Contender(lambda *inputs: ours(*inputs, EPS)), also_forced=True)
        | {"torch": Contender(eager_add if streams == 2 else eager)},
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
        yield as_small_call(norm_case(setting, name, 1, 768))


def gpu_table(setting: Setting) -> Iterator[Case]:
    for name, width, backward in itertools.product(NORMS, (768, 4096, 16384), (False, True)):
        yield norm_case(setting, name, 2**26 // width, width, backward=backward)
    yield as_small_call(norm_case(setting, "add_rms_norm", 1, 4096))
