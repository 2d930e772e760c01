"""Triton and torch kernels, each beside its plain torch reference."""
