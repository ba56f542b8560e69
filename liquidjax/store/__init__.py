"""Writes and checkpoints that a crash cannot leave half done. Internal."""

__all__: list[str] = []
