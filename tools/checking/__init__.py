"""``qd4v check``. It reads a data set as training does, and needs no framework."""
