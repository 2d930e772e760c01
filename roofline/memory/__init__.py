"""Bytes on one GPU: what the model claims, and what a sequence takes of the KV pool."""
