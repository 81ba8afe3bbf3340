"""Measures and draws invariance."""
