"""Fused kernels for PyTorch, with a transformer and a generator built on them."""

from fastlm.backends import backend

__all__ = ["backend"]
