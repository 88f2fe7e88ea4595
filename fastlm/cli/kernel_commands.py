"""The commands about this machine's kernels. What only one of them needs, it imports itself."""

import argparse
import platform
import sys

import torch

from fastlm import __version__, backends
from fastlm.cli.terminal import show_progress, write


def info(arguments: argparse.Namespace) -> None:
    lines = [
        f"fastlm {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"{platform.system()} on {platform.machine()}, {torch.get_num_threads()} threads",
    ]
    for name in backends.NAMES:
        reason = backends.missing(name)
        lines.append(f"{name:<10} {f'not available: {reason}' if reason else describe(name)}")
    write("\n".join(lines) + "\n", sys.stdout)


def check(arguments: argparse.Namespace) -> int:
    from fastlm.validation import run_checks

    passed = failed = 0
    for result in run_checks():
        passed += result.passed
        failed += not result.passed
        name = f"{result.backend} {result.operation} {result.case}"
        if not result.passed:
            write(f"FAILED {name}: {result.detail}\n", sys.stdout)
        elif arguments.verbose:
            write(f"ok     {name}\n", sys.stdout)
        else:
            show_progress(f"{passed + failed} checked")
    if not passed + failed:
        raise RuntimeError("no kernel can run here, so nothing was checked; `fastlm info` says why")
    write(f"{passed} checks passed, {failed} failed\n", sys.stdout)
    return 1 if failed else 0


def bench(arguments: argparse.Namespace) -> int:
    from fastlm.bench.run import run

    return run(arguments)


def describe(backend: str) -> str:
    return "plain PyTorch" if backend == "reference" else backends.load(backend).describe()
