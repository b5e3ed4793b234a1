"""Keep the names in a model as text in the scripts and configurations that precfix writes."""

import textwrap
from collections.abc import Iterator


def one_line(text: str) -> str:
    """Escape line breaks.

    Names come from the model, and must not start a line of their own in a script.
    """
    return "".join(c if c.isprintable() else "?" for c in text)


def comment(text: str) -> Iterator[str]:
    return (f"# {line}" for line in textwrap.wrap(one_line(text), 98, break_on_hyphens=False))
