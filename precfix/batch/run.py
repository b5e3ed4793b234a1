"""Run the jobs of a job file, and write the summaries of their outcomes."""

import fnmatch
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from precfix.batch import reports
from precfix.batch.job import BatchResult, Job, JobResult, Outcome
from precfix.batch.job_file import INDEX, JSON, JUNIT, JobFile
from precfix.batch.pools import Pool, dask_pool, local_pool
from precfix.errors import BackendError, InputError, first_line
from precfix.options.validation import nearest
from precfix.output.report.json_report import to_json
from precfix.progress import Progress, silent
from precfix.storage.output_folder import clear_summaries, write_summaries

_POLL_SECONDS = 0.5
_LOST = Outcome.of_error("The scheduler disconnected or dropped the job. Run the batch again.")
_WRITERS: dict[str, Callable[[BatchResult], str]] = {
    JSON: to_json,
    JUNIT: reports.junit,
    INDEX: reports.index,
}


def select(file: JobFile, patterns: Sequence[str]) -> JobFile:
    """Keep the jobs whose names match a glob. With no glob, keep all."""
    names = [job.name for job in file.jobs]
    kept = set() if patterns else set(names)
    for pattern in patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise InputError(f"--only '{pattern}' matches no job. {nearest(pattern, names)}")
        kept.update(matches)
    return replace(file, jobs=tuple(job for job in file.jobs if job.name in kept))


def run_batch(
    file: JobFile,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> BatchResult:
    """Run every job, and write the summaries.

    At most `jobs` run at once: by default one on this machine, or no limit on a cluster.
    """
    started, total = time.monotonic(), len(file.jobs)
    with _writing(file.folder):
        file.folder.mkdir(parents=True, exist_ok=True)
        # If this run is interrupted, the previous run's summaries must not be mistaken for its own.
        clear_summaries(file.folder, list(_WRITERS))
    most = jobs or (total if scheduler else 1)
    outcomes: dict[str, Outcome] = {}
    with dask_pool(scheduler, progress) if scheduler else local_pool(most) as pool:
        for job, outcome in _as_finished(pool, file.jobs, most, force):
            outcomes[job.name] = outcome
            note = "unchanged" if outcome.reused else f"{outcome.seconds:.1f} s"
            progress(f"[{len(outcomes)}/{total}] {job.name}: {outcome.status} ({note})")
    result = BatchResult(
        source=file.path,
        folder=file.folder,
        jobs=tuple(_result(job, outcomes[job.name]) for job in file.jobs),
        exit_status=max(outcome.exit_status for outcome in outcomes.values()),
        seconds=time.monotonic() - started,
    )
    with _writing(file.folder):
        texts = {name: text_of(result) for name, text_of in _WRITERS.items()}
        write_summaries(
            file.folder, {k: v.encode(errors="backslashreplace") for k, v in texts.items()}
        )
    return result


def _as_finished(
    pool: Pool, jobs: Sequence[Job], most: int, force: bool
) -> Iterator[tuple[Job, Outcome]]:
    waiting = deque(jobs)
    running: dict[Future[Outcome], Job] = {}
    while (waiting or running) and pool.alive():
        while waiting and len(running) < most and pool.alive():
            job = waiting.popleft()
            running[pool.submit(job, force)] = job
        for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
            yield running.pop(future), _outcome(future)
    yield from ((job, _outcome(future)) for future, job in running.items())
    yield from ((job, _LOST) for job in waiting)


def _outcome(future: Future[Outcome]) -> Outcome:
    if future.cancelled() or not future.done():
        return _LOST
    if error := future.exception():
        return Outcome.of_error(
            f"The job could not be run ({type(error).__name__}: {first_line(error)}). On a "
            "cluster, see Dask's logs, and install precfix on the scheduler and every worker."
        )
    return future.result()


def _result(job: Job, outcome: Outcome) -> JobResult:
    host = job.options.get("host")
    return JobResult(job.name, job.model, job.target, host and str(host), job.folder, outcome)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        misplaced = isinstance(error, FileExistsError | NotADirectoryError | IsADirectoryError)
        raise (InputError if misplaced else BackendError)(
            f"Cannot write results in {folder}: {error.strerror}. Choose another --output."
        ) from error
