"""Build an engine from an ONNX file, and keep it under the hash of its bytes."""

import hashlib
import os
import time
from typing import Any, Dict

from .inspector import read_back, tag_layers
from .lock import hold_gpu
from .network import Setup
from .trt import TensorRT, deserialize, publish, recall, remember


def build(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    trt = TensorRT(job["module"], job["plugins"])
    if not trt.is_rtx:  # classic TensorRT times kernels on the GPU as it builds
        hold_gpu(alone=job["settings"].get("dla_core") is not None)  # a core holds few loadables
    started = time.time()
    setup = Setup(trt, job["model"], job["settings"])
    if setup.map:
        tag_layers(trt, setup, setup.map)
    cache = setup.use_timings(recall(job.get("timing_cache")))
    if cache is None:
        cache = setup.use_timings(b"")
    engine = setup.build()
    result = {"seconds": time.time() - started, "bytes": engine.nbytes, "choices": setup.choices}
    if setup.map:
        _runtime, loaded = deserialize(trt, engine, job["settings"].get("dla_core"))
        result.update(read_back(trt, setup, setup.map, loaded))
    result["sha256"] = _keep(job["artifacts"], engine, "engine")
    if cache is not None and job.get("timing_cache"):
        timings = cache.serialize()
        remember(job["timing_cache"], timings)
        if not trt.is_rtx:
            result["timings"] = _keep(job["artifacts"], timings, "timings")
    return result


def _keep(folder: str, data: Any, suffix: str) -> str:
    name = hashlib.sha256(data).hexdigest()
    publish(os.path.join(folder, f"{name}.{suffix}"), data)
    return name
