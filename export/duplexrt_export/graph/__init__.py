"""Builds ONNX graphs, and lowers their operators to each target."""
