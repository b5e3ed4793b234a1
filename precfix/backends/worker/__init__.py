"""The only code that imports TensorRT.

It runs in a process of its own, so a builder that crashes or hangs costs one candidate. It needs
only TensorRT, NumPy and pycuda or cuda-bindings, imports nothing else of precfix, and keeps to
Python 3.6, so that this folder can be copied to any board and run there:

    python3 -m worker JOB_FOLDER

It reads `job.json` in that folder and writes `result.json`, and any arrays, beside it.
"""
