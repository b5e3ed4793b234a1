"""Build ladders of plans, measure their rungs, and choose. Nothing here knows TensorRT.

`emulated.py` has the steps on the emulator, and `built.py` those on engines.
"""
