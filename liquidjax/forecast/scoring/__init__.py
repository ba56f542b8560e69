"""Judges anyone's forecasts, and finished runs beside each other. It does without JAX."""
