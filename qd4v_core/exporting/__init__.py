"""Traces any task's model to one ONNX file, and runs that file."""
