"""Writes predictions as data sets that labelling tools import."""
