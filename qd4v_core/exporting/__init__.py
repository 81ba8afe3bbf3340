"""Traces any task's model to one ONNX file."""
