"""The commands. Each imports what it needs only when it runs, so that --help is quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import precfix
from precfix.cli.batch import batch
from precfix.cli.compare import compare
from precfix.cli.doctor import doctor
from precfix.cli.flags import with_options
from precfix.cli.running import execute, execute_and_summarize

if TYPE_CHECKING:
    from precfix.results import Diagnosis

app = typer.Typer(
    help="Repair ONNX models that are correct in FP32 but wrong as FP16, INT8 or DLA TensorRT "
    "engines.\n\nStart with: precfix repair model.onnx --inputs samples/",
    epilog="Exit status: 0 if the check passed, 1 if it failed, 2 for bad usage or input, "
    "3 for a problem with the environment.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="The FP32 ONNX model.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"precfix {precfix.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            metavar="",
            help="Print the version.",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    pass


@app.command()
@with_options("repair")
def repair(model: ModelPath, **options: Any) -> None:
    """Fix a model's accuracy in reduced precision, at the lowest cost in latency.

    Writes the repaired ONNX model, its engine, a report, and a plan that records the fix.
    """
    result = execute_and_summarize(precfix.repair, model, **options)
    raise typer.Exit(0 if result.passed else 1)


@app.command()
@with_options("diagnose")
def diagnose(model: ModelPath, **options: Any) -> None:
    """Show which layers fail in reduced precision, and why.

    Exits with status 1 if it finds a problem.
    """

    def show(diagnosis: "Diagnosis") -> None:
        from precfix.output.report.terminal import print_diagnosis

        print_diagnosis(diagnosis, everything=options["verbose"])

    diagnosis = execute(precfix.diagnose, model, show=show, **options)
    raise typer.Exit(0 if diagnosis.passed else 1)


@app.command()
@with_options("verify")
def verify(
    model: ModelPath,
    candidate: Annotated[
        Path, typer.Argument(metavar="CANDIDATE", help="The ONNX model or engine to check.")
    ],
    **options: Any,
) -> None:
    """Compare an ONNX model, an engine or your program's outputs with the FP32 model.

    Exits with status 1 if the accuracy check fails.
    """

    check = execute_and_summarize(precfix.verify, model, candidate, **options)
    raise typer.Exit(0 if check.passed else 1)


@app.command()
@with_options("apply")
def apply(
    model: ModelPath,
    plan: Annotated[
        Path, typer.Argument(metavar="PLAN", help="The plan.yaml that `repair` wrote.")
    ],
    **options: Any,
) -> None:
    """Rebuild the repaired model and its engine from a saved plan, without searching.

    With --inputs, also checks the accuracy again.
    """
    result = execute_and_summarize(precfix.apply, model, plan, **options)
    raise typer.Exit(0 if result.passed else 1)


app.command()(compare)
app.command()(batch)
app.command()(doctor)
