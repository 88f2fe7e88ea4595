"""The tables of cases.

Each module covers one operation and offers `cpu_table`, `gpu_table` and perhaps `sweep_table`.
"""

from dataclasses import replace

import torch

from bench.case import Case, Setting
from bench.cases import (
    attention,
    cross_entropy,
    gated_activation,
    generation,
    linear,
    norm,
    paged_attention,
    rotary,
    sampling,
    softmax,
)

MODULES = (
    attention,
    paged_attention,
    norm,
    softmax,
    sampling,
    cross_entropy,
    rotary,
    gated_activation,
    linear,
    generation,
)


def table(setting: Setting) -> dict[str, Case]:
    """The cases by title. Rows that shrink to the same tiny case appear once."""
    return {
        case.title: case
        for module in MODULES
        if hasattr(module, f"{setting.table}_table")
        for dtype in ((torch.bfloat16,) if setting.table == "gpu" else (torch.float32, torch.bfloat16))
        for case in getattr(module, f"{setting.table}_table")(replace(setting, dtype=dtype))
    }
