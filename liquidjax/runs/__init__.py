"""The run folder: its format, its lock and its checkpoints. Internal; see docs/run-folder.md."""

__all__: list[str] = []
