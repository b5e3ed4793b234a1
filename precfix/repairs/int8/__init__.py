"""Quantization to INT8: which layers, at which ranges, and in which form."""
