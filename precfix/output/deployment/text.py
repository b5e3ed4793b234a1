"""Format text for the generated scripts and configurations, so that no name becomes code."""

import textwrap
from collections.abc import Iterator


def one_line(text: str) -> str:
    """Replace line breaks and other unprintable characters with "?".

    Names come from the model, and must not be able to start a new line in a script.
    """
    return "".join(c if c.isprintable() else "?" for c in text)


def comment(text: str) -> Iterator[str]:
    """Wrap text into comment lines."""
    return (f"# {line}" for line in textwrap.wrap(one_line(text), 98, break_on_hyphens=False))
