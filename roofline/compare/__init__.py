"""Several cards or models side by side."""
