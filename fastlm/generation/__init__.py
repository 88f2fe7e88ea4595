"""Text generation and scoring over a paged KV cache."""

from fastlm.generation.cache import KVCache
from fastlm.generation.generator import Generator
from fastlm.generation.results import Chunk, Completion

__all__ = ["Chunk", "Completion", "Generator", "KVCache"]
