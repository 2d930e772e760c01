"""One forward pass as operations, and their time."""
