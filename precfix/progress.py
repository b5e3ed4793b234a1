"""How long steps tell their caller what they are doing. The library itself prints nothing."""

from collections.abc import Callable, Sequence

Progress = Callable[[str], None]


class Step(str):
    """A message of work that can be counted: `done` of `total` units."""

    done: int
    total: int

    def __new__(cls, text: str, done: int, total: int) -> "Step":
        step = super().__new__(cls, text)
        step.done, step.total = done, total
        return step


class Reason(str):
    """A message that says why the search takes its next step."""


class Pause(str):
    """A message that asks a display to leave the terminal to a prompt, until `Resume`."""


class Resume(str):
    """A message that ends a `Pause`."""


class Stages:
    """Turns the steps of several stages into those of one bar, whose total is fixed.

    Each stage takes a part of the bar in proportion to its weight. The bar never goes back.
    """

    TOTAL = 100

    def __init__(self, progress: Progress, weights: Sequence[float]) -> None:
        self._progress, self._done = progress, 0
        self._parts = [self.TOTAL * weight / sum(weights) for weight in weights]
        self._stage = 0

    def advance(self) -> None:
        self._stage += 1

    def __call__(self, message: str) -> None:
        if isinstance(message, Step):
            within = self._parts[self._stage] * message.done / message.total
            self._done = max(self._done, int(sum(self._parts[: self._stage]) + within))
            message = Step(message, self._done, self.TOTAL)
        self._progress(message)


def silent(message: str) -> None:
    """Discard a progress message."""
