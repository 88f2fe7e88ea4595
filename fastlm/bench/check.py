"""Before anything is timed: do the contenders agree, and which back end serves fastlm?"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fastlm import backends
from fastlm.backends.contract import Kernels
from fastlm.bench.case import TOLERANCES, Case, Contender, Inputs, as_tuple

KERNELS = sorted(name for name in vars(Kernels) if name[0].islower() and name not in ("missing", "describe"))


class Disagreement(Exception):
    """A contender's result is not fastlm's."""


@contextlib.contextmanager
def watch_kernels() -> Iterator[set[str]]:
    """Collects "back end.kernel" for each kernel that runs inside it, and does not decline."""
    served: set[str] = set()

    def watched(label: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = kernel(*arguments)
            served.add(label)
            return result

        return call

    with contextlib.ExitStack() as patches:
        for backend in backends.NAMES:
            if backend == "reference" or backends.missing(backend):
                continue
            module = backends.load(backend)
            for name in KERNELS:
                if kernel := getattr(module, name, None):
                    patches.enter_context(
                        mock.patch.object(module, name, watched(f"{backend}.{name}", kernel))
                    )
        yield served


def evidence(contender: Contender, inputs: Inputs) -> tuple[Any, ...]:
    with contender.context():
        return as_tuple((contender.evidence or contender.call)(*inputs))


def require_agreement(
    case: Case, ours: tuple[Any, ...], theirs: tuple[Any, ...], inexact: tuple[int, ...] = ()
) -> None:
    tolerance = case.tolerance or TOLERANCES[case.dtype]
    for index, (our, their) in enumerate(zip(ours, theirs, strict=True)):
        if our.shape != their.shape:
            raise Disagreement(f"result {index} is {list(their.shape)}, and fastlm's {list(our.shape)}")
        their = their.float()
        distance = (torch.dist(our.float(), their) / torch.linalg.vector_norm(their)).item()
        if index not in inexact and not distance <= tolerance:  # NaN fails
            raise Disagreement(
                f"result {index} differs from fastlm's by {distance:.2g}; {tolerance} is allowed"
            )
