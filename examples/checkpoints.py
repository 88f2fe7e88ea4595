"""Loads models of transformers onto the kernels, and saves trained ones."""

import argparse
import sys
from pathlib import Path
from typing import Any

import common
import torch

import fastlm
from fastlm.models import staged_checkpoint
from fastlm.models.checkpoint import Checkpoint


def load_tokenizer(name: str) -> Any:
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if not any(map(Checkpoint(name).find, ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model"))):
        raise FileNotFoundError(f"{name} has no tokenizer")  # transformers would make an empty one
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_patched(auto_class: Any, options: argparse.Namespace, **settings: Any) -> Any:
    """A model of transformers, on fastlm's kernels. Pickles and a checkpoint's own code are refused."""
    import transformers

    # Its report would print the checkpoint's own names unescaped, so the part that matters is printed here.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model, report = auto_class.from_pretrained(
            options.model,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **settings,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        common.say(f"not in the checkpoint, so random: {', '.join(sorted(report['missing_keys']))}")
    common.say(str(fastlm.patch(model.to(options.device))))
    return model


def check_output(folder: Path) -> None:
    """A folder that cannot take a checkpoint should fail before the training, not after it."""
    with staged_checkpoint(folder):
        pass


def save(folder: Path, model: Any, tokenizer: Any) -> None:
    with staged_checkpoint(folder) as stage:
        model.save_pretrained(stage)
        tokenizer.save_pretrained(stage)
    common.say(f"saved in {folder}")
