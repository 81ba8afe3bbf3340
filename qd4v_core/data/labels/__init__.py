"""Recognises files of labels, and names those that nobody read."""
