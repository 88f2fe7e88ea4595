"""The table for pytest-benchmark: wall time of one eager call, the wait for a GPU included."""

import itertools

import torch
from pytest_benchmark.fixture import BenchmarkFixture

from fastlm.bench import cases, check
from fastlm.bench.case import OURS, Setting
from fastlm.bench.measure import draw_rotation


def test_case(benchmark: BenchmarkFixture, setting: Setting, title: str, name: str) -> None:
    case = cases.table(setting)[title]
    contender = case.contenders[name]
    inputs = draw_rotation(setting, case)
    with check.watch_kernels() as served:
        result = check.evidence(contender, inputs[0])
    if name != OURS and contender.checked:
        check.require_agreement(case, check.evidence(case.contenders[OURS], inputs[0]), result)
    rotation = itertools.cycle(inputs)

    def call() -> None:
        contender.call(*next(rotation))
        if setting.on_gpu:
            torch.cuda.synchronize()

    benchmark.group = title
    benchmark.extra_info.update(kernels=sorted(served), steps=case.steps)
    with contender.context():
        if setting.tiny:
            benchmark.pedantic(call, rounds=2)
        else:
            benchmark(call)
