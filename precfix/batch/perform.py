"""Run one job in this process, unless it has already finished and nothing has changed."""

import fcntl
import math
import os
import platform
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from precfix.batch import record
from precfix.batch.job import LOCK, LOG, RECORD, Job, Outcome, Status
from precfix.errors import InputError, PrecfixError, bug_report
from precfix.output.report.html.page import printable
from precfix.output.report.summary import summary
from precfix.results import Result


def perform(job: Job, force: bool) -> Outcome:
    """Run a job, or return its recorded outcome.

    A pass or a failure is recorded. An error is not, so the next run tries the job again.
    """
    if not job.model.exists():
        return Outcome.of_error(
            f"The model {job.model} is not on the machine that got this job. "
            "On a cluster, every worker must see the same files at the same paths."
        )
    own = [name for name in (LOG, RECORD) if os.path.lexists(job.folder / name)]
    if own and not os.path.exists(job.folder / LOCK):
        return Outcome.of_error(
            f"{job.folder} contains {', '.join(own)}, which precfix did not write and would "
            "replace. Choose another --output, or another name for the job.",
            InputError.exit_status,
        )
    try:
        with _folder_locked(job):
            key = record.fingerprint(job)
            if not force and (earlier := record.finished(job, key)):
                return earlier
            (job.folder / RECORD).unlink(missing_ok=True)
            with _logged(job.folder / LOG):
                outcome = _repair(job)
            if outcome.status != "error":
                record.remember(job, key, outcome)
            return outcome
    except OSError as error:
        return Outcome.of_error(
            f"{error.filename or job.folder} could not be read or written: {error.strerror}. "
            "Check the free space and the permissions there."
        )


@contextmanager
def _folder_locked(job: Job) -> Iterator[None]:
    """Lock the job's folder, waiting for any other batch or earlier attempt that uses it."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with (job.folder / LOCK).open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _logged(path: Path) -> Iterator[None]:
    """Redirect stdout and stderr to a file, including what native libraries print in a crash."""
    original = os.dup(2)
    try:
        with path.open("wb") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        yield
    finally:
        for stream in (1, 2):
            os.dup2(original, stream)
        os.close(original)


def _repair(job: Job) -> Outcome:
    started = time.monotonic()

    def log(message: str) -> None:
        os.write(2, f"{time.monotonic() - started:7.1f} s  {printable(message)}\n".encode())

    log(f"Process {os.getpid()} on {platform.node()}")
    try:
        from precfix.api import apply, repair  # slow to import, and a skipped job does not need it

        if job.plan:
            options = {name: value for name, value in job.options.items() if name != "target"}
            result = apply(job.model, job.plan, output=job.folder, progress=log, **options)
        else:
            result = repair(job.model, output=job.folder, progress=log, **job.options)
        outcome = _outcome(result, job.folder)
    except PrecfixError as error:
        outcome = Outcome.of_error(str(error), error.exit_status)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome.of_error(bug_report(error, job.folder / LOG))
    for line in (*outcome.warnings, *(outcome.summary or [outcome.message])):
        log(line)
    return replace(outcome, seconds=time.monotonic() - started)


def _outcome(result: Result, folder: Path) -> Outcome:
    checked, lines = result.verification, summary(result)
    status: Status = "passed" if checked.verdict == "passed" else "unproven"
    error = checked.accuracy.error if checked.accuracy else None
    cost = next((trial.estimated_cost for trial in result.candidates if trial.chosen), None)
    return Outcome(
        status=status if result.passed else "failed",
        exit_status=0 if result.passed else 1,
        message=dict(lines)["Verdict"],
        backend=checked.backend,
        error=None if error == math.inf else error,
        latency_ms=checked.latency.median_ms if checked.latency else None,
        estimated_cost=None if checked.latency or result.dla else cost,
        fp32_nodes=len(result.plan.fp32_nodes),
        summary=tuple(f"{label:<8} {text}" for label, text in lines if label != "Wrote"),
        warnings=result.warnings,
        files=tuple(path.relative_to(folder).as_posix() for path in result.files),
    )
