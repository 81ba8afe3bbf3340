"""Tiles, box fusion and masks in the form that an ONNX graph needs."""
