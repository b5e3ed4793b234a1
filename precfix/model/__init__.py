"""The model: its graph, its files, how it runs on the CPU, and the form that TensorRT accepts."""
