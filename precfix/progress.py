"""How long steps tell their caller what they are doing. The library itself prints nothing."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(message: str) -> None:
    """Discard a progress message."""
