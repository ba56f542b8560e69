"""Watches a training run: its metrics, its flags and its sensitivity."""
