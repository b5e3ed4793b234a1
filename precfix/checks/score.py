"""Grade samples against their limits, and bound the grade of the next input."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from precfix.graph.weights import Array

# The promise is 99 in 100. The search stops at the first plan that seems to keep it, and so favours
# those that are lucky on the samples. The rest of this level pays for that.
_LEVEL = 0.995
# Before any sample is seen, ratios are taken to vary by this much, with the weight of two samples.
_USUAL_SPREAD, _USUAL_WEIGHT = 0.2, 2
# A sample that is far better than the worst says little of how bad the next one can be.
_FLOOR = 1 / 16


class Grade(NamedTuple):
    """How near one sample comes to its limit.

    `ratio` is an error over its limit. Beyond 1 the `rule` fails, and `why` says how. `noise` is by
    how much chance alone moves the ratio's logarithm: much, if few values make it.
    `rows` has the ratio of each row by itself, where the rule adds up rows.
    """

    ratio: float
    why: str | None = None
    rule: str = ""
    noise: float = 0.0
    rows: Array | None = None


def graded(error: float, limit: float, why: str, rule: str) -> Grade:
    if error <= limit:
        return Grade(error / limit if limit else 0.0, None, rule)
    return Grade(error / limit if limit and error > limit else math.inf, why, rule)


@dataclass(frozen=True)
class Score:
    """The `ratios` of independent samples, and the `worst` of all that were run.

    A search that tries many plans finds some whose ratios lie close together by chance. So their
    spread counts as at least `least_spread`, which it takes from a plan that it did not choose.
    """

    ratios: tuple[float, ...]
    worst: float
    least_spread: float = 0.0
    noise: float = 0.0  # as in `Grade`. It needs no samples to be known, and so no Student's t

    @property
    def typical(self) -> float:
        """The geometric mean of the ratios."""
        return math.exp(self._fit(0)[0][0]) if self._is_graded else self.worst

    @property
    def _is_graded(self) -> bool:
        return 0 < max(self.ratios, default=0) < math.inf

    @property
    def spread(self) -> float:
        """The standard deviation of the ratios' logarithms."""
        return float(self._fit(0)[1][0]) if self._is_graded else 0.0

    def bound(self, unseen: int = 0) -> float:
        """A prediction limit for the next input's ratio, from Student's t on the logarithms.

        With `unseen` samples still to run, it is the least that the limit can yet become.
        """
        if not self._is_graded:
            return self.worst
        count, (mean, spread) = len(self.ratios) + unseen, self._fit(unseen)
        student = stdtrit(count - 1 + _USUAL_WEIGHT, _LEVEL)
        width = np.maximum(student * spread, ndtri(_LEVEL) * self.noise) * math.sqrt(1 + 1 / count)
        return max(self.worst, math.exp((mean + width).min()))

    @property
    def reach(self) -> float:
        """How many times as many inputs the bound speaks for as there are samples."""
        return 1 / (1 - _LEVEL) / max(1, len(self.ratios))

    def _fit(self, unseen: int) -> tuple[Array, Array]:
        """Means and spreads. Unseen samples do least harm if alike, and each value is tried."""
        top, count = max(self.ratios), len(self.ratios) + unseen
        logs = np.log(np.maximum(self.ratios, _FLOOR * top))
        others = np.linspace(math.log(_FLOOR * top), math.log(top), 64 if unseen else 1)
        mean = (logs.sum() + unseen * others) / count
        squares = np.square(logs).sum() + unseen * others**2 - count * mean**2
        variance = (squares + _USUAL_WEIGHT * _USUAL_SPREAD**2) / (count - 1 + _USUAL_WEIGHT)
        return mean, np.maximum(np.sqrt(variance), self.least_spread)
