"""Writes a model as an ONNX file, whatever its framework."""
