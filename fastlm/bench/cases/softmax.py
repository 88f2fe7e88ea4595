"""Softmax, plain and with a temperature. Shapes are rows x width."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Limit, Setting, as_small_call, swept_rows, with_backward
from fastlm.bench.rivals import compiled_rival, openvino_rival


def softmax_case(
    setting: Setting, rows: int, width: int, backward: bool = False, temperature: float = 1.0
) -> Case:
    rows, width = setting.size(rows, 8), setting.size(width, 257)

    def eager(x: Tensor) -> Tensor:
        return torch.softmax(x if temperature == 1 else x / temperature, -1)

    def graph(ops: Any, x: Any) -> Any:
        return ops.softmax(
            x if temperature == 1 else ops.divide(x, ops.constant(temperature, x.get_element_type())), -1
        )

    case = Case(
        f"softmax {rows}x{width}" + ("" if temperature == 1 else f" T={temperature}"),
        setting.dtype,
        lambda: (setting.randn(rows, width),),
        setting.ours(Contender(lambda x: fastlm.softmax(x, temperature=temperature)), also_forced=True)
        | {"torch": Contender(eager)}
        | compiled_rival(setting, eager)
        | openvino_rival(setting, graph),
        Limit.COPY,
        lambda x: 2 * x.nbytes,
    )
    return with_backward(case, leaves=1, work_factor=5 / 2) if backward else case


def cpu_table(setting: Setting) -> Iterator[Case]:
    yield softmax_case(setting, 512, 1024)
    yield softmax_case(setting, 256, 4096)
    yield softmax_case(setting, 256, 50257, temperature=0.8)
    yield softmax_case(setting, 256, 4096, backward=True)
    for backward in (False, True):
        yield as_small_call(softmax_case(setting, 1, 768, backward))
    yield as_small_call(softmax_case(setting, 1, 50257, temperature=0.8))


def sweep_table(setting: Setting) -> Iterator[Case]:
    yield from swept_rows("softmax", functools.partial(softmax_case, setting))


def gpu_table(setting: Setting) -> Iterator[Case]:
    for width in (1024, 4096, 32768, 50257, 131072):
        for backward in (False, True):
            yield softmax_case(setting, 2**27 // width, width, backward)
    yield as_small_call(softmax_case(setting, 1, 128256, temperature=0.8))
