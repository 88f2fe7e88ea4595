"""The options that `python -m bench` and `pytest bench` share."""

import argparse
from collections.abc import Callable

import torch

from bench.case import Setting


def add_options(add: Callable[..., object]) -> None:
    add("--device", choices=("cpu", "cuda"), help="where to run (default: the GPU, if there is one)")
    add("--table", choices=("cpu", "gpu", "sweep"), help="which cases to run (default: the device's)")
    add("--tiny", action="store_true", help="rehearse at tiny sizes, whose times mean nothing")
    add("--no-compile", action="store_true", help="leave out the rivals that need torch.compile")


def setting_from(options: argparse.Namespace) -> Setting:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU; expected cpu")
    table = options.table or ("gpu" if device == "cuda" else "cpu")
    if table == "sweep" and device == "cuda":
        raise ValueError("--table is sweep, which is for the CPU; expected --device cpu")
    return Setting(table, device, options.tiny, not options.no_compile)
