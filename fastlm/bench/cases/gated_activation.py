"""silu(gate) * up. Shapes are rows x width."""

from collections.abc import Iterator

import torch.nn.functional as F

import fastlm
from fastlm.bench.case import Case, Contender, Limit, Setting, with_backward


def gated_case(setting: Setting, rows: int, width: int) -> Case:
    rows, width = setting.size(rows, 8), setting.size(width, 96)
    return Case(
        f"gated_activation {rows}x{width}",
        setting.dtype,
        lambda: (setting.randn(rows, width), setting.randn(rows, width)),
        setting.ours(Contender(fastlm.gated_activation))
        | {"torch": Contender(lambda gate, up: F.silu(gate) * up)},
        Limit.COPY,
        lambda gate, up: 3 * gate.nbytes,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    case = gated_case(setting, 512, 1536)
    yield case
    yield with_backward(case, leaves=2, work_factor=8 / 3)


def gpu_table(setting: Setting) -> Iterator[Case]:
    case = gated_case(setting, 8192, 8192)
    yield case
    yield with_backward(case, leaves=2, work_factor=8 / 3)
