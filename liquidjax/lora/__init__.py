"""Low-rank adapters on any pytree of weights."""

__all__: list[str] = []
