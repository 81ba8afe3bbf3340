"""Reads the readouts' data sets: classes, numbers and keypoints."""
