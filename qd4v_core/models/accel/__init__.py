"""Faster forms of convolutions, each with a literal twin in the tests."""
