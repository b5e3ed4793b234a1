"""How long steps tell their caller what they are doing. The library itself prints nothing."""

from collections.abc import Callable

Progress = Callable[[str], None]


class Step(str):
    """A message of work that can be counted: `done` of about `total` units."""

    done: int
    total: int

    def __new__(cls, text: str, done: int, total: int) -> "Step":
        step = super().__new__(cls, text)
        step.done, step.total = done, total
        return step


class Reason(str):
    """A message that says why the search takes its next step."""


def silent(message: str) -> None:
    """Discard a progress message."""
