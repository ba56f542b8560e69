"""The command line: flags in, one library call, text out."""

__all__: list[str] = []
