"""Many instruments on one calendar. One instrument is a universe of one."""
