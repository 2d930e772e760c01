"""A device and its raw timings: the format, the store, timing tables, and the datasheet behind them."""
