"""Experiments around one network: which hyperparameters matter, and which optimizer suits."""
