"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

import precfix
from precfix.cli.running import reported_errors


def compare(
    old: Annotated[
        Path, typer.Argument(metavar="OLD", help="The output folder of the earlier run.")
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The output folder of the later run.")],
    max_drop: Annotated[
        float,
        typer.Option(metavar="POINTS", help="How many points of top-1, mAP or mIoU may be lost."),
    ] = 1.0,
    max_slowdown: Annotated[
        float, typer.Option(metavar="PERCENT", help="By how many percent the latency may increase.")
    ] = 10.0,
    as_json: Annotated[
        bool, typer.Option("--json", metavar="", help="Print the result as JSON.")
    ] = False,
) -> None:
    """Compare the accuracy and latency of two runs.

    Exits with status 1 if the later run is a regression.
    """
    from precfix.output.report.comparison import comparison_lines
    from precfix.output.report.json_report import to_json
    from precfix.output.report.terminal import print_lines

    with reported_errors(verbose=False):
        comparison = precfix.compare(old, new, max_drop=max_drop, max_slowdown=max_slowdown)
    if as_json:
        print(to_json(comparison), end="")
    else:
        print_lines(comparison_lines(comparison))
    raise typer.Exit(0 if comparison.passed else 1)
