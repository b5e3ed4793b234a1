"""Print results and progress in the terminal.

Names from a model are always printed as text, and never act as markup or escape sequences.
"""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from textwrap import TextWrapper

from rich.console import Console
from rich.progress import BarColumn, RenderableColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Column, Table
from rich.text import Text

from precfix.output.report.cause import cause_text
from precfix.output.report.words import Line, Verbatim, count, error_text, share_text
from precfix.progress import Pause, Progress, Reason, Resume, Step
from precfix.results import Diagnosis

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_STYLES = {"PASSED": "bold green", "UNPROVEN": "bold yellow", "FAILED": "bold red"}
_COLUMNS, _LABEL_COLUMNS = 100, 10
_MOST_FAULTS = 20
_QUIET_SECONDS = 15.0


def safe(text: str, style: str = "") -> Text:
    """Return the text with its control characters spelled out."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text), style)


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_lines(lines: Iterable[Line]) -> None:
    """Print each text beside its label, wrapped to the terminal's width.

    A name, a path or a command is never split, so that it can be copied.
    """
    out = console()
    width = (min(out.width, _COLUMNS) if out.is_terminal else _COLUMNS) - _LABEL_COLUMNS
    wrapper = TextWrapper(max(width, 1), break_long_words=False, break_on_hyphens=False)
    for label, text in lines:
        style = _STYLES.get(text.split(" ")[0], "") if label == "Verdict" else ""
        plain = safe(text).plain
        for row, part in enumerate([plain] if isinstance(text, Verbatim) else wrapper.wrap(plain)):
            margin = ("" if row else label).ljust(_LABEL_COLUMNS)
            out.print(Text.assemble((margin, "bold"), (part, style)))


def print_table(table: Table) -> None:
    """Print a table at its full width, since a name that is cut cannot be searched for."""
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)


def print_notice(kind: str, message: str) -> None:
    """Print an error or a warning on stderr."""
    style = "bold red" if kind == "error" else "bold yellow"
    console(stderr=True).print(Text.assemble((f"{kind}: ", style), safe(message)))


def print_diagnosis(diagnosis: Diagnosis, *, everything: bool) -> None:
    out, label = console(), diagnosis.target.upper()
    if plain := diagnosis.plain:
        state = f"passes with {error_text(plain)}" if plain.passed else f"fails: {plain.failure}"
        out.print(safe(f"Plain {label} (emulated) {state}."))
    if diagnosis.rounding:
        out.print(safe(f"Cause: {cause_text(diagnosis)}."))
    if not diagnosis.faults:
        if not diagnosis.rounding:
            where = " on synthetic inputs" if diagnosis.random_inputs else ""
            out.print(f"No layer causes an error{where}.")
        return
    shown = diagnosis.faults if everything else diagnosis.faults[:_MOST_FAULTS]
    table = Table("Layer", "Operator", "Cause", "Peak", "Share", "What happens", box=None)
    for fault in shown:
        figures = f"{fault.peak:.3g}", share_text(fault.share)
        table.add_row(*map(safe, (fault.node, fault.op, fault.cause, *figures, fault.detail)))
    print_table(table)
    if len(shown) < len(diagnosis.faults):
        out.print(f"... and {len(diagnosis.faults) - len(shown)} more; --verbose lists them all.")
    roots = count(len(diagnosis.faults), "root cause")
    out.print(f"{roots}; layers that only inherit the error: {len(diagnosis.inheritors)}.")


@contextmanager
def progress_display(*, verbose: bool) -> Iterator[Progress]:
    """Yield a callback that shows progress on stderr.

    A terminal gets a bar, and a log gets a line for each kind of step. With `verbose`, both get a
    line for every step.
    """
    err = console(stderr=True)
    if err.is_terminal and not verbose:
        text = RenderableColumn(table_column=Column(no_wrap=True, overflow="ellipsis", ratio=1))
        columns = BarColumn(20), TimeElapsedColumn(), text
        with Bar(*columns, console=Console(stderr=True), transient=True, expand=True) as bar:
            task = bar.add_task("", total=None)

            def show(message: str) -> None:
                if isinstance(message, Pause):
                    bar.stop()
                elif isinstance(message, Resume):
                    bar.start()
                elif not isinstance(message, Reason):
                    text.renderable = safe(message)
                if isinstance(message, Step):
                    bar.update(task, completed=message.done, total=message.total)

            yield show
        return
    last, printed = "", 0.0

    def log(message: str) -> None:
        nonlocal last, printed
        if isinstance(message, Reason | Resume) and not verbose:
            return
        kind = message if message.startswith("Building") else message.split(" ")[0]
        kind = message if verbose else kind
        if kind != last or time.monotonic() - printed > _QUIET_SECONDS:
            count = f"[{message.done + 1}/{message.total}] " if isinstance(message, Step) else ""
            err.print(safe(count + message))
            printed = time.monotonic()
        last = kind

    yield log
