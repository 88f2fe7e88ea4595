"""Triton kernels and their launchers. This package imports nothing from fastlm."""
