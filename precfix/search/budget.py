"""Limits on how long the search may go on."""

import math
import time

# A model whose error is spread over all its nodes could be searched for hours, so emulations are
# limited by their arithmetic. Unlike a time limit, that gives the same plan on every machine.
_EMULATED_MULTIPLY_ADDS = 2e12
_FEWEST_EMULATIONS, _MOST_EMULATIONS = 48, 2000


class BudgetEnded(Exception):
    """The search must make do with what it has verified so far."""


class Budget:
    def __init__(self, max_builds: int | None = None, seconds: float | None = None) -> None:
        self.builds = 0
        self.ended = False
        self._max_builds = max_builds or math.inf
        self._deadline = time.monotonic() + (seconds or math.inf)
        self._emulations, self._emulated = 0, 0.0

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

    def affords(self, emulations: int, multiply_adds: float) -> bool:
        """Whether the limits would allow so many more emulations, each of so much arithmetic."""
        count, work = self._emulations + emulations, self._emulated + emulations * multiply_adds
        cheap = count <= _FEWEST_EMULATIONS or work <= _EMULATED_MULTIPLY_ADDS
        return cheap and count <= _MOST_EMULATIONS

    def spend_emulation(self, multiply_adds: float) -> None:
        self._grant(self.affords(1, multiply_adds) and (self.has_time or not self._emulations))
        self._emulations += 1
        self._emulated += multiply_adds

    def _grant(self, allowed: bool) -> None:
        if not allowed:
            self.ended = True
            raise BudgetEnded
