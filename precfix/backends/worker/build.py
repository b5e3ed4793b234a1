"""Build an engine from an ONNX file, and store it under the hash of its bytes."""

import hashlib
import os
import time
from typing import Any, Dict

from .inspector import read_back, tag_layers
from .lock import hold_gpu
from .network import Setup
from .trt import TensorRT, deserialize, read_with_checksum, write_atomically, write_with_checksum


def build(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    """Build the job's engine, and return its record.

    The timing cache is only saved after a successful build, so a build that times out adds nothing
    to it. Some builds are slow: TensorRT 8.5 compiles a chain of elementwise layers again for each
    set of scalar constants, which took about 35 s per set on one Xeon core.
    """
    trt = TensorRT(job["module"], job["plugins"])
    if not trt.is_rtx:  # classic TensorRT times kernels on the GPU as it builds
        # A DLA core has room for few loadables, so a DLA build needs exclusive access.
        hold_gpu(alone=job["settings"].get("dla_core") is not None)
    started = time.time()
    setup = Setup(trt, job["model"], job["settings"])
    if setup.map:
        tag_layers(trt, setup, setup.map)
    cache = setup.use_timings(read_with_checksum(job.get("timing_cache")))
    if cache is None:
        cache = setup.use_timings(b"")
    engine = setup.build()
    result = {"seconds": time.time() - started, "bytes": engine.nbytes, "choices": setup.choices}
    if setup.map:
        _runtime, loaded = deserialize(trt, engine, job["settings"].get("dla_core"))
        result.update(read_back(trt, setup, setup.map, loaded))
    result["sha256"] = _store(job["artifacts"], engine, "engine")
    if cache is not None and job.get("timing_cache"):
        timings = cache.serialize()
        write_with_checksum(job["timing_cache"], timings)
        if not trt.is_rtx:
            result["timings"] = _store(job["artifacts"], timings, "timings")
    return result


def _store(folder: str, data: Any, suffix: str) -> str:
    name = hashlib.sha256(data).hexdigest()
    write_atomically(os.path.join(folder, f"{name}.{suffix}"), data)
    return name
