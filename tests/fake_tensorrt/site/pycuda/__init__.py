"""The part of pycuda that the worker uses."""
