"""Run a job in a child process, so that a crash affects only that job.

Local threads and Dask workers both use `Children`. Starting Python and importing ONNX takes longer
than a small job, so a child is kept for the next one. `multiprocessing` does not work here: it does
not let a daemon such as a Dask worker have children, and its pools break when one process dies.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from precfix.batch.child import GRACE_SECONDS
from precfix.batch.job import LOG, Job, Outcome
from precfix.errors import ending

_START = "import sys; sys.path[:] = sys.argv[1:]; from precfix.batch.child import serve; serve()"
# After a longer job, a restart costs comparatively little and frees the job's memory.
_REUSE_SECONDS = 30.0


class _Child:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START, *map(os.path.abspath, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent, which then stops its children
        )
        self._stopped = False

    @property
    def usable(self) -> bool:
        return not self._stopped and self._process.poll() is None

    def run(self, job: Job, force: bool) -> Outcome:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        started = time.monotonic()
        alarm = threading.Timer(job.timeout or 0, self.stop)
        if job.timeout:
            alarm.start()
        try:
            requests.write(pickle.dumps((job, force)))
            requests.flush()
            outcome: Outcome = pickle.load(replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.stop()
            seconds = time.monotonic() - started
            message = f"{self._ending(job, seconds)} {job.folder / LOG} shows how far it got."
            outcome = replace(Outcome.of_error(message), seconds=seconds)
        finally:
            alarm.cancel()
        return outcome

    def _ending(self, job: Job, seconds: float) -> str:
        if job.timeout and seconds >= job.timeout:
            return f"The job did not finish in {job.timeout:g} s. Raise its `timeout`."
        how = ending(self._process.returncode, ". Run fewer jobs at once")
        return f"The job's process ended with {how}."

    def ask_to_stop(self) -> None:
        self._stopped = True
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def close(self) -> None:
        self.stop()
        assert self._process.stdout
        self._process.stdout.close()


class Children:
    """A pool of child processes, as many as jobs run at once. Any thread may call any method."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()
        self._lock = threading.Lock()
        self._closed = False

    def run(self, job: Job, force: bool) -> Outcome:
        with self._lock:
            if self._closed:
                return Outcome.of_error("The batch was stopped. Run it again.")
            while self._idle and not self._idle[-1].usable:
                self._idle.pop().close()
            child = self._idle.pop() if self._idle else _Child()
            self._busy.add(child)
        outcome = child.run(job, force)
        # A user's script may leave imported modules behind, which the next script would get.
        fresh = outcome.reused or (outcome.seconds < _REUSE_SECONDS and not job.runs_scripts)
        with self._lock:
            self._busy.remove(child)
            if keep := fresh and child.usable and not self._closed:
                self._idle.append(child)
        if not keep:
            child.close()
        return outcome

    def close(self) -> None:
        """Stop all child processes, including those that are running a job."""
        with self._lock:
            self._closed = True
            idle, busy, self._idle = self._idle, list(self._busy), []
        for child in (*busy, *idle):
            child.ask_to_stop()
        for child in busy:
            child.stop()
        for child in idle:
            child.close()
