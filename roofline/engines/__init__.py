"""One module for each serving engine, behind `Engine`."""
