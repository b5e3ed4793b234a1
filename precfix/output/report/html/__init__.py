"""Render report.html, a single file that can be read offline and with JavaScript turned off."""

from precfix.output.report.html.report import render

__all__ = ["render"]
