"""Results, laid out for people. Internal."""

__all__: list[str] = []
