"""The parts of commands that run on a device, and so import torch."""
