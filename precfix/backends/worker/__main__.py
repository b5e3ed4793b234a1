"""Carry out one job."""

import json
import os
import re
import sys
import threading
import traceback
from typing import Any, Callable, Dict

from .build import build
from .execute import run, time_engines
from .probe import probe
from .trt import WorkerError, publish

JOBS: Dict[str, Callable[[Dict[str, Any], str], Dict[str, Any]]] = {
    "probe": probe,
    "build": build,
    "run": run,
    "time": time_engines,
}


def _end_with_client() -> None:
    """The client holds standard input open, so its end means that the client is gone."""
    while os.read(0, 1024):
        pass
    os._exit(1)


def _hold_gpu(alone: bool) -> None:
    """Until the process ends, keep timings apart from all other jobs on this machine.

    Jobs queue at a gate, so that a waiting timing is not overtaken by one build after another.
    """
    if sys.platform == "win32":
        return
    import fcntl

    visible = re.sub(r"\W", "_", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))[:64]
    stem = os.environ.get("PRECFIX_GPU_LOCK") or f"/tmp/precfix-gpu-{visible}"
    gate, hold = (_open_shared(f"{stem}.{part}") for part in ("gate", "lock"))
    fcntl.flock(gate, fcntl.LOCK_EX)
    fcntl.flock(hold, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
    os.close(gate)


def _open_shared(path: str) -> int:
    """In /tmp, Linux refuses O_CREAT on another user's file even where it exists."""
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)


def main(folder: str) -> None:
    with open(os.path.join(folder, "job.json"), encoding="utf-8") as stream:
        job = json.load(stream)
    if job.get("watch_client"):
        threading.Thread(target=_end_with_client, daemon=True).start()
    try:
        _hold_gpu(alone=job["kind"] == "time")
        result = JOBS[job["kind"]](job, folder)
    except WorkerError as error:
        result = {"error": str(error)}
    except Exception as error:  # the client reports it; the log keeps the trace
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    publish(os.path.join(folder, "result.json"), json.dumps(result).encode())


if __name__ == "__main__":
    main(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)  # TensorRT and CUDA objects can crash when Python frees them in its own order
