"""Keep timings apart from all other GPU work that precfix does on this machine."""

import os
import re
import sys


def hold_gpu(alone: bool) -> None:
    """Wait for the GPU, and hold it until the process ends.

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
