"""The public operations. Each checks its arguments, then runs a kernel under autograd, or the reference."""
