"""The search: its driver, its space, and what tells it from another."""
