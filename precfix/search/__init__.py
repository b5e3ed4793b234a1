"""Build ladders of plans, measure their rungs, and choose the fastest that passes.

Start reading at `search.py`. Nothing in this package knows TensorRT.
"""
