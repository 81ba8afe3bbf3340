"""Weights and training state on disk, read without running code."""
