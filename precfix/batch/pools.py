"""Where jobs run: on this machine, or on the workers of a Dask cluster."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from precfix import __version__
from precfix.batch.job import Job, Outcome
from precfix.batch.process import Children
from precfix.errors import BackendError, InputError, first_line
from precfix.progress import Progress


@dataclass(frozen=True)
class Pool:
    """Something that runs jobs.

    Once a pool is not `alive`, its unfinished futures may never finish.
    """

    submit: Callable[[Job, bool], Future[Outcome]]
    alive: Callable[[], bool] = lambda: True


# On a Dask worker, these processes are reused across tasks. They end when the worker does.
_children_of_worker = Children()


@contextmanager
def local_pool(size: int) -> Iterator[Pool]:
    """Run up to `size` jobs at once in child processes on this machine."""
    with ThreadPoolExecutor(size) as threads, closing(Children()) as children:
        yield Pool(lambda job, force: threads.submit(children.run, job, force))


@contextmanager
def dask_pool(address: str, progress: Progress) -> Iterator[Pool]:
    """Connect to a Dask cluster. If a worker dies, Dask gives its jobs to another worker."""
    try:
        from distributed import Client
    except ImportError as error:
        raise BackendError(
            "--scheduler needs Dask. Install precfix with its extra: pip install 'precfix[dask]'."
        ) from error
    # Dask logs a traceback for each error that it raises, which would report it twice.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    try:
        client: Any = Client(address, set_as_default=False)  # type: ignore[no-untyped-call]
    except (ValueError, TypeError) as error:
        raise InputError(
            f"--scheduler cannot be '{address}' ({first_line(error)}). "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from error
    except (OSError, RuntimeError) as error:
        raise BackendError(
            f"No Dask scheduler answers at {address} ({first_line(error)}). "
            "Start one with `dask scheduler`, and give the address that it prints."
        ) from error
    with client:
        if not client.nthreads():
            progress(f"Waiting for a worker; start one with `dask worker {address}`")
        executor = client.get_executor(pure=False)
        stream = client.scheduler_comm  # a client that reconnects has lost its tasks
        yield Pool(
            submit=lambda job, force: executor.submit(_on_worker, job, force, __version__),
            alive=lambda: client.status == "running" and not stream.closed(),
        )


def _on_worker(job: Job, force: bool, version: str) -> Outcome:
    if version != __version__:
        return Outcome.of_error(
            f"The worker has precfix {__version__}, not {version}. "
            "Install the same version on every machine."
        )
    return _children_of_worker.run(job, force)
