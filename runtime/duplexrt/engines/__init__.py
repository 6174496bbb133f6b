"""Inference engines: ONNX Runtime on the CPU, and TensorRT or ONNX Runtime on a GPU."""
