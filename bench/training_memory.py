"""Peak memory of GPT-2's training step, weights, gradients and AdamW included."""

import multiprocessing
import resource

import torch

from fastlm.bench.case import Setting
from fastlm.bench.cases import models

CONVERTERS = {
    "transformers": lambda model: model,
    "patched": models.patched,
    "Transformer": models.as_transformer,
}


def peak_megabytes(name: str, dtype: torch.dtype) -> float:
    """Beyond what the process held after its imports."""
    setting = Setting("models", "cpu", dtype=dtype)
    models.build(Setting("models", "cpu", tiny=True), "GPT-2")
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = CONVERTERS[name](models.build(setting, "GPT-2"))
    step = models.training_step(setting)
    for _ in range(3):
        ids = torch.randint(model.config.vocab_size, (4, 512))
        step(model, ids, torch.ones_like(ids))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) * 1024 / 1e6


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for dtype in (torch.float32, torch.bfloat16):
            peaks = {name: pool.apply(peak_megabytes, (name, dtype)) for name in CONVERTERS}
            shares = [
                f"{name} {peak:,.0f} MB ({peak / peaks['transformers']:.2f})" for name, peak in peaks.items()
            ]
            print(f"{dtype}: {', '.join(shares)}", flush=True)


if __name__ == "__main__":
    main()
