"""A card by itself: its headline figures, its health, and cards side by side."""
