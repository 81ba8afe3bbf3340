"""The `qd4v` command and its scripts."""
