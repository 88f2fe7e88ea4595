"""One plain training loop, and its options."""

import argparse
import math
import os
import random
from collections.abc import Callable, Iterator

import common
import torch
from torch import Tensor, nn


def add_options(
    parser: argparse.ArgumentParser, steps: int, batch_size: int, learning_rate: float | None
) -> None:
    add = parser.add_argument
    add("--steps", type=common.count, default=steps, help="of the optimiser")
    add("--batch-size", type=common.count, default=batch_size, help="sequences in a step")
    add("--learning-rate", type=common.positive, default=learning_rate, help="at its peak")
    add("--bfloat16", action="store_true", help="train under autocast; the weights stay float32")
    add("--seed", type=int, default=0, help="makes a run repeatable")


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """Weight decay is for matrices, not for biases and norms."""
    trained = [value for value in model.parameters() if value.requires_grad]
    groups = [
        {"params": [value for value in trained if value.dim() > 1], "weight_decay": 0.1},
        {"params": [value for value in trained if value.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)


def train(
    model: nn.Module,
    batch_loss: Callable[[random.Random], Tensor],
    options: argparse.Namespace,
    optimizer: torch.optim.Optimizer | None = None,
    start: int = 0,
) -> Iterator[float]:
    """Yields each step's loss. `batch_loss` draws a batch with the generator that it is given.

    The batch, the dropout and the learning rate follow from the step's number, so a run can be taken up at
    any `start` with nothing but the weights and the optimiser's state.
    """
    optimizer = optimizer or adamw(model)
    with common.progress(range(start, options.steps), "step", initial=start, total=options.steps) as bar:
        for step in bar:
            rng = random.Random(f"{options.seed} {step}")
            torch.manual_seed(rng.getrandbits(31) + int(os.environ.get("RANK", 0)))
            warm_up = min(1.0, 20 * (step + 1) / options.steps)
            decay = 0.55 + 0.45 * math.cos(math.pi * step / options.steps)
            for group in optimizer.param_groups:
                group["lr"] = options.learning_rate * warm_up * decay

            model.train()
            with torch.autocast(options.device.type, torch.bfloat16, enabled=options.bfloat16):
                loss = batch_loss(rng)
            loss.backward()
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                raise ValueError(f"training diverged at step {step + 1}; lower --learning-rate")
            optimizer.step()
            optimizer.zero_grad()
            model.eval()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            yield loss.item()
