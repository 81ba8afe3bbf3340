"""Reads segmentation data sets in any layout, and writes masks. Needs no framework."""
