"""Propose plans, read measurements, and choose. `flow.py` has the steps; nothing knows TensorRT."""
