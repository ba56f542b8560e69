"""From files as people have them to rows, and from rows to one clean series."""
