"""Softmax, plain and with a temperature. Shapes are rows x width."""

from collections.abc import Iterator

import torch
from torch import Tensor

import fastlm
from bench.case import Case, Contender, Limit, Setting, as_small_call, with_backward


def softmax_case(setting: Setting, rows: int, width: int, temperature: float = 1.0) -> Case:
    rows, width = setting.size(rows, 8), setting.size(width, 257)

    def eager(x: Tensor) -> Tensor:
        return torch.softmax(x if temperature == 1 else x / temperature, -1)

    return Case(
        f"softmax {rows}x{width}" + ("" if temperature == 1 else f" T={temperature}"),
        setting.dtype,
        lambda: (setting.randn(rows, width),),
        setting.ours(Contender(lambda x: fastlm.softmax(x, temperature=temperature)), also_forced=True)
        | {"torch": Contender(eager)},
        Limit.COPY,
        lambda x: 2 * x.nbytes,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    yield softmax_case(setting, 512, 1024)
    yield softmax_case(setting, 256, 4096)
    yield softmax_case(setting, 256, 50257, temperature=0.8)
    yield as_small_call(softmax_case(setting, 1, 768))
    yield as_small_call(softmax_case(setting, 1, 50257, temperature=0.8))


def gpu_table(setting: Setting) -> Iterator[Case]:
    for width in (1024, 4096, 32768, 50257, 131072):
        case = softmax_case(setting, 2**27 // width, width)
        yield case
        yield with_backward(case, leaves=1, work_factor=5 / 2)
    yield as_small_call(softmax_case(setting, 1, 128256, temperature=0.8))
