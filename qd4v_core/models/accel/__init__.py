"""Faster copies of frozen networks, each with a literal twin in the tests."""
