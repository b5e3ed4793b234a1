"""Progress messages, which long steps pass to a callback. The library itself prints nothing."""

from collections.abc import Callable, Sequence

Progress = Callable[[str], None]


class Step(str):
    """A progress message with a count: `done` of `total` units of work."""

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
    """A progress callback that merges the steps of several stages into one bar with a fixed total.

    Each stage gets a part of the bar in proportion to its weight. The number of counted tasks in a
    stage is not known in advance, so each task fills a fixed share of what is left of that part.
    The bar never moves backwards.
    """

    TOTAL, _SHARE = 100, 0.2

    def __init__(self, progress: Progress, weights: Sequence[float]) -> None:
        self._progress, self._done, self._start = progress, 0.0, 0.0
        self._last: Step | None = None
        self._parts = [self.TOTAL * weight / sum(weights) for weight in weights]
        self._stage = 0

    def advance(self) -> None:
        """Move the bar to the start of the next stage."""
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
