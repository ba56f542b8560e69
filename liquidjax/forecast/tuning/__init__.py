"""From bars to a finished run, and what can be asked of one."""
