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

    Each stage takes a part of the bar in proportion to its weight. It is not known how many counted
    tasks a stage has, so each takes a share of what is left of it. The bar never goes back.
    """

    TOTAL, _SHARE = 100, 0.2

    def __init__(self, progress: Progress, weights: Sequence[float]) -> None:
        self._progress, self._done, self._start = progress, 0.0, 0.0
        self._last: Step | None = None
        self._parts = [self.TOTAL * weight / sum(weights) for weight in weights]
        self._stage = 0

    def advance(self) -> None:
        self._stage += 1
        self._done, self._last = sum(self._parts[: self._stage]), None

    def __call__(self, message: str) -> None:
        if isinstance(message, Step):
            last, self._last = self._last, message
            if not last or last.total != message.total or last.done > message.done:
                self._start = self._done
            left = sum(self._parts[: self._stage + 1]) - self._start
            reached = self._start + self._SHARE * left * message.done / message.total
            self._done = max(self._done, reached)
            message = Step(message, int(self._done), self.TOTAL)
        self._progress(message)


def silent(message: str) -> None:
    """Discard a progress message."""
