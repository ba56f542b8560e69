"""From files as people have them to one clean series of bars, and back to files."""
