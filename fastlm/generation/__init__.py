"""Text generation and scoring over a paged KV cache."""

from fastlm.generation.cache import KVCache
from fastlm.generation.generator import Completion, Generator
from fastlm.generation.sequence import Chunk

__all__ = ["Chunk", "Completion", "Generator", "KVCache"]
