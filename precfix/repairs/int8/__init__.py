"""INT8 quantization: the layers to quantize, their ranges, and the Q/DQ nodes to write."""
