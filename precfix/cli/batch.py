"""The `batch` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from precfix.cli.running import reported_errors

if TYPE_CHECKING:
    from precfix.batch.job import BatchResult
    from precfix.batch.job_file import JobFile

_MOST_MISTAKES = 20


def _print_schema(asked: bool) -> None:
    if asked:
        from precfix.batch.job_schema import schema_text

        sys.stdout.write(schema_text())
        raise typer.Exit


def batch(
    file: Annotated[Path, typer.Argument(metavar="JOBS", help="The YAML job file.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="The folder for all results. It overrides `output` in the job file.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="How many jobs to run at once. Default: 1, or no limit with --scheduler.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run the jobs on a Dask cluster, through this scheduler."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Run only the jobs that match this name or glob."),
    ] = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", metavar="", help="Rerun finished jobs even if nothing has changed."
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            metavar="",
            help="Validate the file and list its jobs without running them.",
        ),
    ] = False,
    schema: Annotated[
        bool,
        typer.Option(
            "--schema",
            metavar="",
            help="Print the JSON Schema of job files.",
            callback=_print_schema,
            is_eager=True,
        ),
    ] = False,
    json: Annotated[
        bool,
        typer.Option("--json", metavar="", help="Print the results as JSON instead of the table."),
    ] = False,
    quiet: Annotated[
        bool,
        typer.Option("--quiet", metavar="", help="Print only warnings, errors and failed jobs."),
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option(
            "--verbose",
            metavar="",
            help="Print each job's summary, and the traceback of an internal error.",
        ),
    ] = False,
) -> None:
    """Run all the repairs that a YAML job file lists.

    Exits with the highest exit status of any job.
    """
    from precfix.batch.run import run_batch, select
    from precfix.output.report.json_report import to_json
    from precfix.progress import silent

    with reported_errors(verbose):
        listed = select(_read(file, output), only or ())
        if dry_run:
            sys.stdout.write(to_json(listed) if json else "" if quiet else _names(listed))
            return
        progress = silent if quiet else _log
        result = run_batch(listed, jobs=jobs, scheduler=scheduler, force=force, progress=progress)
    _print_problems(result)
    if json:
        sys.stdout.write(to_json(result))
    elif not quiet:
        _print_table(result, summaries=verbose)
    raise typer.Exit(result.exit_status)


def _read(file: Path, output: Path | None) -> "JobFile":
    from precfix.batch.job_file import read_jobs
    from precfix.batch.job_schema import JobFileError
    from precfix.output.report.terminal import print_notice

    try:
        return read_jobs(file, output)
    except JobFileError as error:
        for mistake in error.mistakes[:_MOST_MISTAKES]:
            print_notice("error", mistake)
        if (others := len(error.mistakes) - _MOST_MISTAKES) > 0:
            print_notice("error", f"... and {others} more.")
        raise SystemExit(error.exit_status) from None


def _names(file: "JobFile") -> str:
    return "".join(f"{job.name}\n" for job in file.jobs)


def _log(message: str) -> None:
    from precfix.output.report.terminal import console, safe

    console(stderr=True).print(safe(message))


def _print_problems(result: "BatchResult") -> None:
    """Print the warnings and errors. A warning that several jobs share is printed once."""
    from precfix.output.report.terminal import print_notice

    warned: dict[str, list[str]] = {}
    for job in result.jobs:
        for warning in job.outcome.warnings:
            warned.setdefault(warning, []).append(job.name)
    for warning, (first, *others) in warned.items():
        print_notice("warning", f"{first}{f' and {len(others)} more' if others else ''}: {warning}")
    for job in result.jobs:
        if job.outcome.exit_status:
            print_notice("error", f"{job.name}: {job.outcome.message}")


def _print_table(result: "BatchResult", *, summaries: bool) -> None:
    from rich.table import Table

    from precfix.batch.job_file import INDEX, JSON, JUNIT
    from precfix.batch.reports import HEADINGS, cells, tally
    from precfix.output.report.terminal import console, print_table, safe

    out, table = console(), Table(*HEADINGS, box=None, pad_edge=False)
    for job in result.jobs:
        name, status, *figures = cells(job)
        colour = {"passed": "green", "unproven": "yellow"}.get(status, "red")
        table.add_row(safe(name), safe(status, colour), *map(safe, figures))
        if summaries and job.outcome.summary:
            out.print(safe(name, "bold"), *map(safe, job.outcome.summary), "", sep="\n")
    print_table(table)
    out.print(safe(tally(result), "bold"))
    out.print(safe(f"Wrote {result.folder}: {INDEX}, {JSON}, {JUNIT} ({result.seconds:.0f} s)"))
