"""The accuracy rule and the table of kernel cases, which both `fastlm check` and the tests run."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fastlm import backends
from fastlm.validation import attention, rows, sampling
from fastlm.validation.accuracy import Mismatch, assert_accurate, poisoned_outputs
from fastlm.validation.trial import Case, Trial

__all__ = [
    "CASES",
    "Case",
    "CheckResult",
    "Mismatch",
    "Trial",
    "assert_accurate",
    "poisoned_outputs",
    "run_checks",
]

CASES: dict[str, list[Case]] = attention.CASES | rows.CASES | sampling.CASES


class CheckResult(NamedTuple):
    backend: str
    operation: str
    case: str
    passed: bool
    detail: str


def run_checks() -> Iterator[CheckResult]:
    """Runs every case, in every dtype, on each back end that can run here and is meant to serve it."""
    for name in backends.NAMES:
        if name == "reference" or backends.missing(name):
            continue
        device = "cpu" if "cpu" in backends.load(name).DEVICE_TYPES else "cuda"
        for operation, cases in CASES.items():
            for case in cases:
                for dtype in backends.KERNEL_DTYPES:
                    trial = Trial(name, device, dtype)
                    if name in case.backends or ("hopper" in case.backends and trial.on_hopper):
                        yield _run(operation, case, trial)


def _run(operation: str, case: Case, trial: Trial) -> CheckResult:
    label = f"{case.name} {str(trial.dtype).removeprefix('torch.')}"
    try:
        with backends.backend(trial.backend), torch.enable_grad():
            case.check(trial)
    except Exception as error:  # A kernel that fails to build or launch is a finding, like a wrong number.
        return CheckResult(trial.backend, operation, label, False, f"{type(error).__name__}: {error}")
    return CheckResult(trial.backend, operation, label, True, "")
