"""The part of cuda-bindings that the worker uses."""
