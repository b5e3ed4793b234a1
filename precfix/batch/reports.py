"""Format a batch's results as table cells, as JUnit XML and as an index page."""

import os
from collections import Counter
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

from precfix.batch.job import LOG, BatchResult, JobResult
from precfix.output.report.html.page import fill, printable
from precfix.output.report.words import count

HEADINGS = ("Job", "Status", "Checked on", "Error", "Latency or cost", "FP32 layers", "Time")
_LINKED = ("report.html", "plan.yaml")


def cells(job: JobResult) -> tuple[str, ...]:
    """Return a job's row of the table, in the order of `HEADINGS`."""
    done = job.outcome
    took = "unchanged" if done.reused else f"{done.seconds:.1f} s"
    if done.status == "error":
        return job.name, done.status, "", "", "", "", took
    speed = "" if done.estimated_cost is None else f"{done.estimated_cost:.2f}x (estimate)"
    return (
        job.name,
        done.status,
        "emulator" if done.backend == "emulator" else "engine",
        "no value" if done.error is None else f"{done.error:.1e}",
        speed if done.latency_ms is None else f"{done.latency_ms:.3f} ms",
        str(done.fp32_nodes),
        took,
    )


def tally(result: BatchResult) -> str:
    """Return a line that counts the jobs by status."""
    found = Counter(job.outcome.status for job in result.jobs)
    parts = [
        f"{found[state]} {state}" for state in ("passed", "unproven", "failed") if found[state]
    ]
    if found["error"]:
        parts.append(count(found["error"], "error"))
    reused = sum(job.outcome.reused for job in result.jobs)
    skipped = f" ({reused} unchanged since the last run)" if reused else ""
    return f"{count(len(result.jobs), 'job')}: {', '.join(parts)}{skipped}"


def junit(result: BatchResult) -> str:
    """Return the JUnit report.

    An unchanged job keeps its verdict, so that a failure does not turn into a skipped test.
    """
    found = Counter(job.outcome.status for job in result.jobs)
    totals = {
        "name": printable(f"precfix {result.source.name}"),
        "tests": str(len(result.jobs)),
        "failures": str(found["failed"]),
        "errors": str(found["error"]),
        "time": f"{result.seconds:.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped="0")
    for job in result.jobs:
        done = job.outcome
        case = ElementTree.SubElement(
            suite,
            "testcase",
            name=job.name,
            classname=f"precfix.{job.target}",
            time=f"{0 if done.reused else done.seconds:.3f}",
        )
        if tag := {"failed": "failure", "error": "error"}.get(done.status):
            message = printable(done.message)
            ElementTree.SubElement(case, tag, message=message).text = message
        lines = (*done.summary, *(f"Warning: {warning}" for warning in done.warnings))
        ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, lines))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def index(result: BatchResult) -> str:
    """Return the HTML page that lists all jobs."""
    states = {job.outcome.status for job in result.jobs}
    return fill(
        "index.html",
        result=result,
        tally=tally(result),
        tone=next(state for state in ("error", "failed", "unproven", "passed") if state in states),
        headings=HEADINGS,
        rows=[(job, cells(job), _links(job, result.folder)) for job in result.jobs],
    )


def _links(job: JobResult, folder: Path) -> dict[str, str]:
    """List the links to a job's files.

    After an error the folder may contain an earlier run's report, which gets no link.
    """
    names = [name for name in sorted(job.outcome.files, reverse=True) if name.endswith(_LINKED)]
    if os.path.exists(job.folder / LOG):
        names.append(LOG)
    relative = Path(os.path.relpath(job.folder, folder))
    return {name: quote(os.fsencode((relative / name).as_posix())) for name in names}
