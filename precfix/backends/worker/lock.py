"""Keep timings apart from all other GPU work that precfix does on this machine."""

import fcntl
import os
import re
from typing import List

_held: List[int] = []


def hold_gpu(alone: bool) -> None:
    """Wait for the GPU, and hold it until the next call or the end of the process.

    Jobs queue at a gate, so that a waiting timing is not overtaken by one build after another.
    """
    while _held:  # two jobs that each waited with a share in hand would wait for ever
        os.close(_held.pop())
    visible = re.sub(r"\W", "_", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))[:64]
    stem = os.environ.get("PRECFIX_GPU_LOCK") or f"/tmp/precfix-gpu-{visible}"
    gate, hold = (_open_shared(f"{stem}.{part}") for part in ("gate", "lock"))
    fcntl.flock(gate, fcntl.LOCK_EX)
    fcntl.flock(hold, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
    os.close(gate)
    _held.append(hold)


def _open_shared(path: str) -> int:
    """Open a lock file that users share.

    In /tmp, Linux refuses O_CREAT on another user's file even where it exists.
    """
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
