"""Propose plans, read measurements, and choose. Nothing here knows TensorRT."""
