"""Run a model on the CPU, in ONNX Runtime."""
