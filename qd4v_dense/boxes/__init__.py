"""Boxes without a framework: their files, their fusion and their scores."""
