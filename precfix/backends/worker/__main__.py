"""Run one job, and write its result."""

import ctypes
import json
import os
import signal
import sys
import threading
import traceback
from typing import Any, Callable, Dict

from .build import build
from .execute import layer_times, run, time_engines
from .probe import probe
from .trt import SetupError, WorkerError, write_atomically

_SET_PARENT_DEATH_SIGNAL = 1

JOBS: Dict[str, Callable[[Dict[str, Any], str], Dict[str, Any]]] = {
    "probe": probe,
    "build": build,
    "run": run,
    "layer_times": layer_times,
    "time": time_engines,
}


def _end_with_client() -> None:
    """Exit when the client is gone.

    The client keeps this process's standard input open for as long as it runs.
    """
    while os.read(0, 1024):
        pass
    os._exit(1)


def _end_with_parent() -> None:
    """Ask the operating system to kill this process when its parent exits.

    `_end_with_client` is not enough, because no thread runs while a hung call holds the GIL.
    """
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)


def main(folder: str) -> None:
    with open(os.path.join(folder, "job.json"), encoding="utf-8") as stream:
        job = json.load(stream)
    if job.get("watch_client"):
        _end_with_parent()
        threading.Thread(target=_end_with_client, daemon=True).start()
    try:
        result = JOBS[job["kind"]](job, folder)
    except WorkerError as error:
        result = {"error": str(error), "lasting": isinstance(error, SetupError)}
    except Exception as error:  # the client reports it, and the log keeps the traceback
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    write_atomically(os.path.join(folder, "result.json"), json.dumps(result).encode())


if __name__ == "__main__":
    main(sys.argv[1])
    sys.stdout.flush()
    os._exit(0)  # TensorRT and CUDA objects can crash when Python frees them in its own order
