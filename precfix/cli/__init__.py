"""The command line: a thin layer over `precfix.api`."""

import io
import sys
from typing import Any

from precfix.cli.interrupts import exit_on_interrupt


class _PipeTolerantFile(io.FileIO):
    """Ignores a closed pipe, so that `| head` changes neither the work nor the exit status."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def main() -> None:
    exit_on_interrupt()
    from precfix.cli.commands import app

    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            raw = io.BufferedWriter(_PipeTolerantFile(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)
    app(prog_name="precfix")
