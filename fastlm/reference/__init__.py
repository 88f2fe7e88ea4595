"""Every operation in plain, differentiable PyTorch: its definition, and the path where no kernel serves.

These functions take arguments that are already checked, and never wait for the host.
"""
