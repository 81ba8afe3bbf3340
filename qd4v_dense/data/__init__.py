"""Reads the labels of dense tasks. Needs no framework."""
