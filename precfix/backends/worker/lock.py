"""A GPU lock, which keeps precfix's other jobs on this machine from disturbing a timing."""

import fcntl
import os
import re
from typing import List

_held: List[int] = []


def hold_gpu(alone: bool) -> None:
    """Take the GPU lock, and keep it until the next call or the end of the process.

    The lock is exclusive if `alone` is set, and shared otherwise. Jobs first queue at a second
    lock, the gate, so that a stream of builds cannot starve a waiting timing job.
    """
    while _held:  # release first, or two jobs upgrading a shared lock would deadlock
        os.close(_held.pop())
    visible = re.sub(r"\W", "_", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))[:64]
    stem = os.environ.get("PRECFIX_GPU_LOCK") or f"/tmp/precfix-gpu-{visible}"
    gate, hold = (_open_shared(f"{stem}.{part}") for part in ("gate", "lock"))
    fcntl.flock(gate, fcntl.LOCK_EX)
    fcntl.flock(hold, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
    os.close(gate)
    _held.append(hold)


def _open_shared(path: str) -> int:
    """Open a lock file that several users share.

    In /tmp, Linux refuses O_CREAT on another user's file even if the file already exists.
    """
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
