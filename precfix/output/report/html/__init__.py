"""report.html: one file that needs no network, and no script to be read."""

from precfix.output.report.html.report import render

__all__ = ["render"]
