"""Run an API call for a command: show progress, and turn errors into messages and statuses."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import typer

from precfix.cli.interrupts import INTERRUPTED, raising_on_interrupt
from precfix.errors import PrecfixError, bug_report
from precfix.progress import silent

T = TypeVar("T")


@contextmanager
def reported_errors(verbose: bool) -> Iterator[None]:
    from precfix.output.report.terminal import print_notice

    try:
        with raising_on_interrupt():
            yield
    except PrecfixError as error:
        print_notice("error", str(error))
        raise typer.Exit(error.exit_status) from None
    except KeyboardInterrupt:
        print_notice("error", "Interrupted. Run the same command to go on; finished work is kept.")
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

    `options` are all the flags; those that only concern the display are taken out here.
    """
    from precfix.output.report.json_report import to_json
    from precfix.output.report.terminal import print_notice, progress_display

    as_json, quiet, verbose = (options.pop(name) for name in ("json", "quiet", "verbose"))
    given = {name: value for name, value in options.items() if value not in (None, [])}
    with reported_errors(verbose):
        with nullcontext(silent) if quiet else progress_display(verbose=verbose) as progress:
            result = function(*arguments, progress=progress, **given)
        for warning in getattr(result, "warnings", ()):
            print_notice("warning", warning)
    if as_json:
        print(to_json(result), end="")
    elif not quiet:
        show(result)
    return result
