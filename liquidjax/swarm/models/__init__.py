"""The families of models that the swarm can train."""
