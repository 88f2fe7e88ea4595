"""The options that `fastlm bench` and `pytest bench` share."""

import argparse
import importlib.util
import random
from collections.abc import Callable

import torch

from fastlm.bench.case import Setting

TABLES = {
    "quick": "each operation against torch, in under a minute",
    "full": "the device's own, cpu or gpu",
    "cpu": "usual cases",
    "gpu": "usual cases",
    "sweep": "ranges of sizes, against compilers too",
    "corners": "odd shapes drawn from --seed",
    "models": "patched transformers models",
}


def add_options(add: Callable[..., object], default_table: str) -> None:
    add("--device", choices=("cpu", "cuda"), help="where to run (default: the GPU, if there is one)")
    described = "; ".join(f"{name}: {text}" for name, text in TABLES.items())
    add("--table", choices=TABLES, default=default_table, help=f"{described} (default: {default_table})")
    add("--seed", type=int, default=random.SystemRandom().randrange(10**6), help="default: a fresh one")
    add("--tiny", action="store_true", help="rehearse at tiny sizes, whose times mean nothing")
    add("--no-compile", action="store_true", help="leave out what needs torch.compile")


def setting_from(options: argparse.Namespace) -> Setting:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU; expected cpu")
    table = options.table if options.table != "full" else "gpu" if device == "cuda" else "cpu"
    if table == "sweep" and device == "cuda":
        raise ValueError("--table is sweep, which is for the CPU; expected --device cpu")
    if table not in ("quick", "corners") and importlib.util.find_spec("transformers") is None:
        raise ValueError(f"the {table} table has transformers as a rival: pip install transformers")
    compiles = not options.no_compile and table != "quick"
    return Setting(table, device, options.tiny, compiles, seed=options.seed)
