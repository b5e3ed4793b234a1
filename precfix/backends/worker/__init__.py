"""The TensorRT worker, which is the only code that imports TensorRT.

It runs in a separate process, so a builder that crashes or hangs only fails one candidate. It needs
only TensorRT, NumPy and pycuda or cuda-bindings, imports nothing else from precfix, and stays
compatible with Python 3.6. This folder can therefore be copied to any board and run there:

    python3 -m worker JOB_FOLDER

It reads `job.json` in that folder, and writes `result.json` and any arrays next to it.
"""
