"""One transformer for GPT-2 and the Llama family, and the reading and writing of their checkpoints."""

from fastlm.models.config import Config
from fastlm.models.rotary_config import RotaryConfig
from fastlm.models.saving import staged_checkpoint
from fastlm.models.transformer import Output, Transformer

__all__ = ["Config", "Output", "RotaryConfig", "Transformer", "staged_checkpoint"]
