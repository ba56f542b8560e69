"""All that is kept on disk: atomic writes, models, folders of trials, and their older formats."""

__all__: list[str] = []
