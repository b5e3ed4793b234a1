"""Enforce --max-builds and --time-budget, which are the only limits on the search."""

import math
import time


class Budget:
    """Counts builds and time. `ended` says that a limit has refused a step."""

    def __init__(self, max_builds: int | None = None, seconds: float | None = None) -> None:
        self.builds, self.ended = 0, False
        self._max_builds = max_builds or math.inf
        self._deadline = time.monotonic() + (seconds or math.inf)

    def grants_step(self) -> bool:
        return self._grant(time.monotonic() < self._deadline)

    def grants_build(self) -> bool:
        """Ask for one build.

        The first is always granted: without it there would be nothing to return.
        """
        granted = not self.builds or (
            self._grant(self.builds < self._max_builds) and self.grants_step()
        )
        self.builds += granted
        return granted

    def _grant(self, allowed: bool) -> bool:
        self.ended |= not allowed
        return allowed
