"""Marks the checkout as the `roofcast` package for type checkers. It is not shipped."""
