"""Bytes on one GPU: the model's memory footprint, and what a sequence takes of the KV cache."""
