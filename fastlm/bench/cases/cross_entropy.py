"""Cross-entropy of logits (rows x vocabulary) and of a linear head (rows x width x vocabulary)."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Limit, Setting, as_small_call, swept_rows, with_backward
from fastlm.bench.rivals import compiled_rival


def draw_target(setting: Setting, rows: int, vocabulary: int) -> Tensor:
    return torch.randint(vocabulary, (rows,), device=setting.device)


def logits_case(setting: Setting, rows: int, vocabulary: int, backward: bool = False) -> Case:
    rows, vocabulary = setting.size(rows, 16), setting.size(vocabulary, 4099)  # a smaller call is torch's
    case = Case(
        f"cross_entropy {rows}x{vocabulary}",
        setting.dtype,
        lambda: (setting.randn(rows, vocabulary), draw_target(setting, rows, vocabulary)),
        setting.ours(Contender(fastlm.cross_entropy))
        | {"torch": Contender(F.cross_entropy)}
        | compiled_rival(setting, F.cross_entropy),
        setting.streaming,
        lambda logits, target: logits.nbytes,
        gigabytes=4,
    )
    return with_backward(case, leaves=1, work_factor=3, outputs_like=()) if backward else case


def head_case(setting: Setting, rows: int, width: int, vocabulary: int, backward: bool) -> Case:
    """`torch` forms all the logits. `chunked` is torch's own function, from release 2.13."""
    rows, width, vocabulary = setting.size(rows, 8), setting.size(width, 32), setting.size(vocabulary, 257)
    rivals = {"torch": Contender(lambda x, weight, target: F.cross_entropy(F.linear(x, weight), target))}
    if options := getattr(torch.nn, "LinearCrossEntropyOptions", None):
        # In bfloat16 it adds up the loss in bfloat16, and gets it wrong. The gradients are right.
        inexact = (0,) if backward and setting.dtype == torch.bfloat16 else ()
        rivals["chunked"] = Contender(
            functools.partial(F.linear_cross_entropy, options=options()), inexact=inexact
        )
    case = Case(
        f"linear_cross_entropy {rows}x{width}x{vocabulary}",
        setting.dtype,
        lambda: (
            setting.randn(rows, width),
            setting.randn(vocabulary, width, std=width**-0.5),
            draw_target(setting, rows, vocabulary),
        ),
        setting.ours(Contender(fastlm.linear_cross_entropy)) | rivals,
        Limit.ARITHMETIC,
        lambda *_: 2 * rows * width * vocabulary,
        seconds=400,
        gigabytes=7,
    )
    return with_backward(case, leaves=2, work_factor=3, outputs_like=()) if backward else case


def cpu_table(setting: Setting) -> Iterator[Case]:
    for backward in (False, True):
        yield logits_case(setting, 256, 50257, backward)
        yield as_small_call(logits_case(setting, 1, 768, backward))


def sweep_table(setting: Setting) -> Iterator[Case]:
    yield from swept_rows("cross_entropy", functools.partial(logits_case, setting))
    yield replace(head_case(setting, 4096, 768, 50257, True), group="linear_cross_entropy +backward")


def gpu_table(setting: Setting) -> Iterator[Case]:
    for backward in (False, True):
        yield logits_case(setting, 2048, 128256, backward)
        yield head_case(setting, 4096, 2048, 128256, backward)
