"""Joins markets, search and the swarm. Internal: its public names are `liquidjax`'s own."""

__all__: list[str] = []
