"""Facts as data files with their loaders: GPUs, models, engines and shipped profiles."""
