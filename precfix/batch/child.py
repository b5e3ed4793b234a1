"""The child process that runs jobs. It reads them from stdin and writes outcomes to stdout."""

import os
import pickle
import queue
import signal
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from precfix.batch.job import Job

GRACE_SECONDS = 5.0


def serve() -> None:
    """Run the jobs that the parent sends, one at a time, until it closes the pipe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A job's own input and output must not interfere with the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    waiting: queue.SimpleQueue[tuple[Job, bool]] = queue.SimpleQueue()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=_listen, args=(requests, waiting), daemon=True).start()
        from precfix.batch.perform import perform

        while True:
            pickle.dump(perform(*waiting.get()), replies)
            replies.flush()
    os._exit(128 + signal.SIGTERM)


def _listen(requests: BinaryIO, waiting: queue.SimpleQueue[tuple[Job, bool]]) -> None:
    """Queue each job that arrives.

    The input ends when the parent stops this process or dies. In both cases the job must end.
    """
    try:
        with suppress(EOFError):
            while True:
                waiting.put(pickle.load(requests))
    finally:
        os.kill(os.getpid(), signal.SIGTERM)  # unwinds the job, which removes its scratch files
        time.sleep(GRACE_SECONDS)
        os._exit(1)
