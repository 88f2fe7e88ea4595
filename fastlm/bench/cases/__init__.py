"""The tables of cases.

A module adds to the table of some name by offering a function `<name>_table`.
"""

from dataclasses import replace

import torch

from fastlm.backends import KERNEL_DTYPES
from fastlm.bench.case import Case, Setting
from fastlm.bench.cases import (
    attention,
    corners,
    cross_entropy,
    gated_activation,
    generation,
    linear,
    models,
    norm,
    paged_attention,
    quick,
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
    models,
    corners,
    quick,
)
_DTYPES = {"gpu": (torch.bfloat16,), "corners": KERNEL_DTYPES}


def table(setting: Setting) -> dict[str, Case]:
    """The cases by title. Rows that shrink to the same tiny case appear once."""
    return {
        case.title: case
        for module in MODULES
        if hasattr(module, f"{setting.table}_table")
        for dtype in _DTYPES.get(setting.table, (torch.float32, torch.bfloat16))
        for case in getattr(module, f"{setting.table}_table")(replace(setting, dtype=dtype))
    }
