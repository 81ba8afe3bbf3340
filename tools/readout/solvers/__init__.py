"""Solves and scores linear heads."""
