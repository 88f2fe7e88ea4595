"""Cross-entropy of logits (rows x vocabulary) and of a linear head (rows x width x vocabulary)."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import fastlm
from bench.case import Case, Contender, Limit, Setting, with_backward


def draw_target(setting: Setting, rows: int, vocabulary: int) -> Tensor:
    return torch.randint(vocabulary, (rows,), device=setting.device)


def logits_case(setting: Setting, rows: int, vocabulary: int) -> Case:
    rows, vocabulary = setting.size(rows, 8), setting.size(vocabulary, 257)
    return Case(
        f"cross_entropy {rows}x{vocabulary}",
        setting.dtype,
        lambda: (setting.randn(rows, vocabulary), draw_target(setting, rows, vocabulary)),
        setting.ours(Contender(fastlm.cross_entropy)) | {"torch": Contender(F.cross_entropy)},
        setting.streaming,
        lambda logits, target: logits.nbytes,
        gigabytes=4,
    )


def head_case(setting: Setting, rows: int, width: int, vocabulary: int) -> Case:
    """The rival forms all the logits, which is torch's fastest way."""
    rows, width, vocabulary = setting.size(rows, 8), setting.size(width, 32), setting.size(vocabulary, 257)
    return Case(
        f"linear_cross_entropy {rows}x{width}x{vocabulary}",
        setting.dtype,
        lambda: (
            setting.randn(rows, width),
            setting.randn(vocabulary, width, std=width**-0.5),
            draw_target(setting, rows, vocabulary),
        ),
        setting.ours(Contender(fastlm.linear_cross_entropy))
        | {"torch": Contender(lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target))},
        Limit.ARITHMETIC,
        lambda *_: 2 * rows * width * vocabulary,
        gigabytes=7,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    yield logits_case(setting, 256, 50257)


def gpu_table(setting: Setting) -> Iterator[Case]:
    for case in (logits_case(setting, 2048, 128256), head_case(setting, 4096, 2048, 128256)):
        yield case
        leaves = 2 if case.operation == "linear_cross_entropy" else 1
        yield with_backward(case, leaves=leaves, work_factor=3, outputs_like=())
