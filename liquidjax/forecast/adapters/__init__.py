"""Keeps a saved model current with low-rank adapters."""
