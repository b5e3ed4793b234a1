"""Run a command under a time and a memory limit, and measure what it used. Linux only."""

from __future__ import annotations

import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_mb: float


@dataclass(frozen=True)
class Outcome:
    """How a process ended.

    Attributes:
        exit_code: Negative if a signal ended it.
        exceeded: The limit for which it was ended, if any.
        seconds: Wall time, with start-up and imports.
        cpu_seconds: User and system time, over all threads.
        peak_memory_mb: The largest resident size.
    """

    exit_code: int
    exceeded: Literal["time", "memory"] | None
    seconds: float
    cpu_seconds: float
    peak_memory_mb: float


def run(command: Sequence[str], log: Path, limits: Limits, env: Mapping[str, str]) -> Outcome:
    """Run the command with its output in `log`, adding `env` to the environment."""
    start = time.monotonic()
    exceeded: Literal["time", "memory"] | None = None
    with log.open("wb") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **env})
    try:
        # WNOWAIT leaves the child to be reaped by wait4, which alone reports its usage.
        while not (
            exceeded or os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ):
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - start > limits.seconds:
                exceeded = "time"
            elif _resident_mb(child.pid) > limits.memory_mb:
                exceeded = "memory"
    finally:
        os.kill(child.pid, signal.SIGKILL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    return Outcome(
        exit_code=child.returncode,
        exceeded=exceeded,
        seconds=time.monotonic() - start,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_memory_mb=usage.ru_maxrss * 1024 / 1e6,
    )


def _resident_mb(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6
