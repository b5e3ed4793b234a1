"""Run an API call for a command: show progress, and turn errors into messages and exit codes."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from precfix.cli.interrupts import INTERRUPTED, raising_on_interrupt
from precfix.errors import PrecfixError, bug_report
from precfix.progress import silent

if TYPE_CHECKING:
    from precfix.results import Check, Result

T = TypeVar("T")
Summarized = TypeVar("Summarized", "Result", "Check")
_DISPLAY_FLAGS = ("json", "quiet", "verbose")


@contextmanager
def reported_errors(verbose: bool) -> Iterator[None]:
    """Print any error as one message, and exit with the status that belongs to it."""
    from precfix.output.report.terminal import print_notice

    try:
        with raising_on_interrupt():
            yield
    except PrecfixError as error:
        print_notice("error", str(error))
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        print_notice("error", "Interrupted. Run the same command to resume; finished work is kept.")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if verbose:
            traceback.print_exc()
        print_notice("error", bug_report(error, "the output of --verbose"))
        raise typer.Exit(PrecfixError.exit_status) from None


def execute(
    function: Callable[..., T], *arguments: object, show: Callable[[T], None], **options: Any
) -> T:
    """Call an API function, and show its result.

    `options` are all the flags. Those that only control the display are not passed on.
    """
    from precfix.output.report.json_report import to_json
    from precfix.output.report.terminal import print_notice, progress_display

    as_json, quiet, verbose = (options[name] for name in _DISPLAY_FLAGS)
    with reported_errors(verbose):
        with nullcontext(silent) if quiet else progress_display(verbose=verbose) as progress:
            result = function(*arguments, progress=progress, **_given(options))
        for warning in getattr(result, "warnings", ()):
            print_notice("warning", warning)
    if as_json:
        print(to_json(result), end="")
    elif not quiet:
        show(result)
    return result


def execute_and_summarize(
    function: Callable[..., Summarized], *arguments: Path, **options: Any
) -> Summarized:
    """Call `repair`, `apply` or `verify`, and print its summary."""

    def show(result: "Result | Check") -> None:
        from precfix.output.report.invocation import Invocation
        from precfix.output.report.summary import check_summary, summary
        from precfix.output.report.terminal import print_lines
        from precfix.results import Check

        typed = Invocation(function.__name__, arguments, _given(options))
        if isinstance(result, Check):
            print_lines(check_summary(result, typed, brief=not options["verbose"]))
        else:
            print_lines(summary(result, typed, brief=not options["verbose"]))

    return execute(function, *arguments, show=show, **options)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that the user has given, apart from those of the display."""
    return {k: v for k, v in options.items() if v not in (None, []) and k not in _DISPLAY_FLAGS}
