"""Run engines on samples, and time them against each other."""

import os
import time
from typing import Any, Callable, Dict, List, Optional

import numpy as np

from .cuda import Device, as_graph, open_device
from .engine import Engine, load_engine
from .inspector import untagged
from .lock import hold_gpu
from .trt import TensorRT, WorkerError, read_optional

_WARM_UP_SECONDS = 0.2
_ROUNDS = 31
_ROUND_MILLISECONDS = 10.0
_MOST_LAUNCHES = 200


def _load(trt: TensorRT, device: Device, path: str, dla_core: Optional[int]) -> Engine:
    data = read_optional(path)
    if not data:
        raise WorkerError(f"the engine {path} is missing or empty")
    return load_engine(trt, device, data, path + ".kernels", dla_core)


def _sample(files: Dict[str, str]) -> Dict[str, Any]:
    return {name: np.load(path) for name, path in files.items()}


def run(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    """Run an engine on the job's samples. Output j of sample i is written to `i-j.npy`.

    Each sample has a step. `start` begins a sequence, and `next` takes its state inputs from the
    previous outputs. `again` repeats the previous sample as a CUDA graph. Its kernels then run back
    to back, which exposes races between them that separate launches can miss.
    """
    hold_gpu(alone=False)  # loading an engine disturbs a timing as much as running one
    trt, device = TensorRT(job["module"], job["plugins"]), open_device(job.get("cuda"))
    engine = _load(trt, device, job["engine"], job["dla_core"])
    state: Dict[str, Any] = {}
    outputs: Dict[str, Any] = {}
    for index, (step, files) in enumerate(job["samples"]):
        if step != "again":
            fed = job["state"] if step == "next" else {}
            state = {name: outputs[output] for output, name in fed.items()}
        replayed = bool(step == "again" and job.get("cuda_graph"))
        outputs = engine.infer(dict(_sample(files), **state), replayed=replayed)
        for position, name in enumerate(engine.outputs):
            np.save(os.path.join(folder, f"{index}-{position}.npy"), outputs[name])
    engine.save_kernels()
    for _, files in job["samples"] if job.get("deletes_samples") else ():
        for path in files.values():
            os.remove(path)
    return {"outputs": engine.outputs, "bindings": engine.bindings}


def time_engines(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    """Time the job's engines.

    The engines take turns, so that a drift in clocks or temperature affects them all equally.
    """
    hold_gpu(alone=False)
    trt, device = TensorRT(job["module"], job["plugins"]), open_device(job.get("cuda"))
    sample = _sample(job["sample"])
    engines = [_load(trt, device, path, job["dla_core"]) for path in job["engines"]]
    for engine in engines:
        engine.infer(sample)
    capturable = [e for e in engines if e.has_fixed_outputs and job["cuda_graph"]]
    graphs = [as_graph(device, engine.launch) for engine in capturable]
    captured = [graph for graph in graphs if graph]
    replayed = len(captured) == len(engines)  # all or none, to keep the times comparable
    launches = captured if replayed else [engine.launch for engine in engines]
    hold_gpu(alone=True)
    counts = [_warm_up(device, launch) for launch in launches]
    rounds: List[List[float]] = [[] for _ in engines]
    for turn in range(_ROUNDS):
        for step in range(len(engines)):
            index = (turn + step) % len(engines)
            rounds[index].append(_mean_time(device, launches[index], counts[index]))
    return {"milliseconds": rounds, "cuda_graph": replayed}


def layer_times(job: Dict[str, Any], folder: str) -> Dict[str, Any]:
    """Return each layer's median time, by its name without the inspector's tags."""
    hold_gpu(alone=True)
    trt, device = TensorRT(job["module"], job["plugins"]), open_device(job.get("cuda"))
    engine = _load(trt, device, job["engine"], job["dla_core"])
    engine.infer(_sample(job["sample"]))
    times = engine.layer_times(_ROUNDS)
    return {"milliseconds": {untagged(name): float(np.median(t)) for name, t in times.items()}}


def _warm_up(device: Device, launch: Callable[[], None]) -> int:
    """Warm the engine up, and return how many launches fill a timing round."""
    end = time.time() + _WARM_UP_SECONDS
    once = device.milliseconds(launch)
    while time.time() < end:
        once = device.milliseconds(launch)
    return max(1, min(_MOST_LAUNCHES, int(_ROUND_MILLISECONDS / max(once, 1e-3))))


def _mean_time(device: Device, launch: Callable[[], None], count: int) -> float:
    def repeat() -> None:
        for _ in range(count):
            launch()

    launch()  # brings this engine's weights back into the caches
    return device.milliseconds(repeat) / count
