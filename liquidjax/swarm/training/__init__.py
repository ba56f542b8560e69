"""Trains groups of any model as vmapped batches, on every core, device and host."""
