"""Optimizers as optax transformations, and the training monitor."""

__all__: list[str] = []
