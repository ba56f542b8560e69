"""The simpler forecasters that a network has to beat."""
