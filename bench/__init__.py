"""The benchmarks that need more than the installed package: peers, checkpoints or pytest-benchmark."""
