"""Searching the launch settings of roofcast's Triton kernels on the local card, and keeping the winners."""
