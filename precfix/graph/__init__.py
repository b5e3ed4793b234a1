"""ONNX models in memory: load, normalise, run on the CPU and save."""
