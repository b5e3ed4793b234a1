"""The interface to a machine that runs the TensorRT worker, and its local implementation."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from precfix.errors import BackendError, CandidateError, KilledError, ending
from precfix.storage.files import content_hash, write_atomically

WORKER = Path(__file__).parent / "worker"
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_NO_MEMORY = re.compile(r"out.?of.?memory|MemoryError|bad_alloc", re.IGNORECASE)
# Load the worker as a top-level package, so that it imports neither precfix nor its dependencies.
_START = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("worker", sys.argv.pop(1))
sys.modules["worker"] = importlib.util.module_from_spec(spec)
runpy.run_module("worker", run_name="__main__")
"""


@dataclass(frozen=True)
class Finished:
    """A job's `result.json`, and a local folder with the files that it wrote."""

    result: Mapping[str, Any]
    folder: Path


class Host(Protocol):
    """A machine that runs worker jobs.

    It stores two kinds of file. Inputs are named after their content. Artifacts, such as engines,
    are written by jobs and kept for later runs.
    """

    name: str | None  # None for this machine

    def send(self, name: str, content: Callable[[], bytes]) -> str:
        """Copy an input to the host unless it is already there, and return its path."""

    def share(self, path: Path) -> str:
        """Return a path at which jobs can read a local file."""

    def artifact(self, name: str) -> str:
        """Return the path at which a job can store a file for later runs."""

    def checksum(self, name: str) -> str | None:
        """Return an artifact's SHA-256, or None if it does not exist."""

    def fetch(self, name: str) -> Path:
        """Return a local file with an artifact's content."""

    def run(self, job: Mapping[str, Any], timeout: float) -> AbstractContextManager[Finished]:
        """Run one job. A job that fails, crashes or hangs raises CandidateError."""

    def close(self) -> None:
        """Stop any job that is still running."""


class LocalHost:
    """Runs each job in a child process on this machine."""

    name: str | None = None

    def __init__(self, scratch: Path, artifacts: Path) -> None:
        self._scratch, self._artifacts = scratch, artifacts
        self._running: set[subprocess.Popen[bytes]] = set()
        self._sending = threading.Lock()
        self._closed = False
        (scratch / "inputs").mkdir(parents=True, exist_ok=True)

    def send(self, name: str, content: Callable[[], bytes]) -> str:
        path = self._scratch / "inputs" / name
        with self._sending:
            if not path.exists():
                write_atomically(path, content())
        return str(path)

    def share(self, path: Path) -> str:
        return str(path.absolute())

    def artifact(self, name: str) -> str:
        return str(self._artifacts / name)

    def checksum(self, name: str) -> str | None:
        try:
            os.utime(self._artifacts / name)  # the cache evicts the least recently used files
        except FileNotFoundError:
            return None
        return content_hash(self._artifacts / name)

    def fetch(self, name: str) -> Path:
        return self._artifacts / name

    @contextmanager
    def run(self, job: Mapping[str, Any], timeout: float) -> Iterator[Finished]:
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            folder = Path(name)
            (folder / "job.json").write_text(json.dumps({**job, "watch_client": True}))
            status = self._wait(folder, timeout)
            yield finished(folder, status, timeout)

    def _wait(self, folder: Path, timeout: float) -> int | None:
        command = [sys.executable, "-c", _START, str(WORKER / "__init__.py"), str(folder)]
        with (
            (folder / "log").open("wb") as log,
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=_environment(),
            ) as process,
        ):
            self._running.add(process)
            try:
                return None if self._closed else process.wait(timeout)
            except subprocess.TimeoutExpired:
                return None
            finally:
                process.kill()
                self._running.discard(process)

    def close(self) -> None:
        self._closed = True
        for process in list(self._running):
            process.kill()


def _environment() -> dict[str, str]:
    """Return the worker's environment variables.

    The worker runs in another folder, so relative import paths must be made absolute first.
    """
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}


def finished(folder: Path, status: int | None, timeout: float) -> Finished:
    """Read a job's result. `status` is the worker's exit status, or None if it ran out of time."""
    if status is None:
        raise KilledError(f"TensorRT did not finish in {timeout:g} s (see --build-timeout)")
    try:
        result = json.loads((folder / "result.json").read_text())
    except FileNotFoundError:
        kind = KilledError if -status in _FROM_OUTSIDE else CandidateError
        raise kind(_crash(folder, status)) from None
    if "error" in result:
        reason = " ".join(result["error"].split())[:800]
        if _NO_MEMORY.search(reason):
            raise KilledError(reason)
        if result.get("lasting"):
            raise BackendError(f"{reason[:1].upper()}{reason[1:]}.")
        raise CandidateError(reason)
    return Finished(result, folder)


def _crash(folder: Path, status: int) -> str:
    how = ending(status, " (see --workspace)")
    log = (folder / "log").read_text(errors="replace").strip().splitlines()
    return f"the TensorRT worker ended with {how}" + (f": {log[-1][:300]}" if log else "")
