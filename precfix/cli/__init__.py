"""The command line: a thin layer over `precfix.api`."""

from precfix.cli.commands import app


def main() -> None:
    app(prog_name="precfix")
