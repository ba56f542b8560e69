"""The run folder: its format and its lock. Internal; see docs/reference/run-folder.md."""

__all__: list[str] = []
