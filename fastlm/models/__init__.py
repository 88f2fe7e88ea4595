"""One transformer for GPT-2 and the Llama family, and the reading of their checkpoints."""

from fastlm.models.config import Config
from fastlm.models.transformer import Output, Transformer

__all__ = ["Config", "Output", "Transformer"]
