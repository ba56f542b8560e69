"""The parts of `swarm_speed.py`."""
