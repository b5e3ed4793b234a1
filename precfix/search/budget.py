"""Limits on how long the search may go on."""

import math
import time

# Keeps a model whose error is spread over all its nodes from being searched for hours.
_MOST_EMULATIONS = 400


class BudgetEnded(Exception):
    """The search must make do with what it has verified so far."""


class Budget:
    def __init__(self, max_builds: int | None = None, seconds: float | None = None) -> None:
        self.builds = 0
        self.ended = False
        self._max_builds = max_builds or math.inf
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._emulations = 0

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def spend_build(self) -> None:
        """The first is always granted: without it there would be nothing to return."""
        self._grant(self.builds < self._max_builds and (self.has_time or not self.builds))
        self.builds += 1

    def refund_build(self) -> None:
        """For a build that was granted, but whose turn came after the time had run out."""
        self.builds -= 1
        self.ended = True

    def spend_emulation(self) -> None:
        self._grant(self._emulations < _MOST_EMULATIONS and (self.has_time or not self._emulations))
        self._emulations += 1

    def _grant(self, allowed: bool) -> None:
        if not allowed:
            self.ended = True
            raise BudgetEnded
