"""Rotary position embedding. Shapes are batch x heads x length x head size."""

from collections.abc import Iterator

import torch
from torch import Tensor

import fastlm
from fastlm.bench.case import Case, Contender, Inputs, Limit, Setting, with_backward


def eager(x: Tensor, _: object, tables: tuple[Tensor, Tensor]) -> Tensor:
    """As model code writes it, with whole-width tables in x's dtype."""
    cos, sin = tables
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def rotary_case(setting: Setting, batch: int, length: int) -> Case:
    batch, heads, length, head_size = batch, setting.size(32, 2), setting.size(length, 8), 128

    def draw() -> Inputs:
        angles = 2 * torch.pi * torch.rand(length, head_size // 2, device=setting.device)
        halves = angles.cos(), angles.sin()
        whole = tuple(half.repeat(1, 2).to(setting.dtype) for half in halves)
        return setting.randn(batch, heads, length, head_size), halves, whole

    return Case(
        f"rotary {batch}x{heads}x{length}x{head_size}",
        setting.dtype,
        draw,
        setting.ours(Contender(lambda x, tables, _: fastlm.rotary(x, *tables))) | {"torch": Contender(eager)},
        Limit.COPY,
        lambda x, *_: 2 * x.nbytes,
    )


def cpu_table(setting: Setting) -> Iterator[Case]:
    yield rotary_case(setting, 1, 256)


def gpu_table(setting: Setting) -> Iterator[Case]:
    case = rotary_case(setting, 4, 4096)
    yield case
    yield with_backward(case, leaves=1, work_factor=2)
