"""The run folder: its format and its lock. Internal; see docs/run-folder.md."""

__all__: list[str] = []
