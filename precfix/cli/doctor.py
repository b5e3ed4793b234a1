"""The `doctor` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer

from precfix.cli.flags import with_options
from precfix.cli.running import execute
from precfix.errors import BackendError
from precfix.progress import Progress

if TYPE_CHECKING:
    from precfix.workflow.doctor import Checkup

_COLOURS = {"as assumed": "green", "NOT as assumed": "bold red", "failed": "bold red"}


@with_options("doctor")
def doctor(**options: Any) -> None:
    """Show the TensorRT, GPU, DLA and JetPack setup, and test its FP16 behavior.

    Exits with status 1 if a probe fails or contradicts precfix's assumptions.

    Exits with status 3 if no engine can run.
    """
    from precfix.options.config import gather_options
    from precfix.output.report.terminal import print_notice
    from precfix.workflow.doctor import examine

    def run(*, progress: Progress, config: str | None = None, **given: Any) -> "Checkup":
        return examine(gather_options("doctor", config, given), progress)

    checkup = execute(run, show=_show, **options)
    if not checkup.environment.runs:
        print_notice(
            "error", f"No engine can run, so nothing was probed: {checkup.environment.obstacle}."
        )
        raise typer.Exit(BackendError.exit_status)
    raise typer.Exit(0 if checkup.passed else 1)


def _facts(checkup: "Checkup") -> Iterator[tuple[str, str]]:
    found = checkup.environment
    yield "Host", ", ".join(filter(None, (found.host or "this machine", found.machine)))
    if found.board or found.l4t:
        software = f"JetPack {found.jetpack or 'unknown'}, L4T {found.l4t or 'unknown'}"
        yield "Board", f"{found.board_model or found.board or 'Jetson'}, {software}"
    yield "Release", f"{found.release}, {checkup.typing} typing" if found.version else "no TensorRT"
    if found.gpu and found.cuda_driver:
        cuda = f"CUDA {found.cuda_driver // 1000}.{found.cuda_driver % 1000 // 10}"
        capability = f"compute capability {found.compute_capability}"
        yield "GPU", f"{found.gpu}, {capability}, {cuda} through {found.cuda_library}"
    else:
        yield "GPU", "present, but not usable" if found.gpu_present else "none"
    yield "DLA", {0: "none", 1: "1 core"}.get(found.dla_cores, f"{found.dla_cores} cores")
    yield from ((k, v) for k, v in (("Power", found.power_mode), ("Clocks", found.clocks)) if v)
    yield "Engines", "built and run" if found.runs else "only built" if found.builds else "none"


def _show(checkup: "Checkup") -> None:
    from rich.table import Table

    from precfix.output.report.terminal import print_lines, print_table, safe

    print_lines(_facts(checkup))
    table = Table("On", "Probe", "Outcome", "Error", "Status", box=None, pad_edge=False)
    for finding in checkup.findings:
        error = "" if finding.error is None else f"{finding.error:.1e}"
        status: str = finding.status
        if status == "NOT as assumed":
            status += f" ({', or '.join(finding.assumed)})"
        cells = finding.device.upper(), finding.question, finding.outcome, error
        table.add_row(*map(safe, cells), safe(status, _COLOURS.get(finding.status, "")))
    if checkup.findings:
        print()
        print_table(table)
