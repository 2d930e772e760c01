"""How a model is spread over GPUs, and what each of them then holds."""
