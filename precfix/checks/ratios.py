"""The error/tolerance ratio, in which every rule reports its result. A ratio above 1 fails."""

import math
from typing import NamedTuple

from precfix.model.graph.weights import Array

# No relative limit exceeds this, whatever the tolerance is.
_MOST_ERROR = 0.5
# A near-tie may change a prediction, but at most this share of all samples' predictions may change.
MOST_TIES = 0.25
# The margin within which a prediction counts as a near-tie is the tolerance, up to this value.
WIDEST_TIE = 0.1


class Tally(NamedTuple):
    """How many predictions have changed, including near-ties, and the share that may change.

    `what` is the failure message, with {} in place of a count such as "3 of 5".
    """

    what: str
    changed: int
    total: int
    allowed: float = MOST_TIES

    def joined(self, other: "Tally") -> "Tally":
        return self._replace(changed=self.changed + other.changed, total=self.total + other.total)

    def error_ratio(self) -> "ErrorRatio":
        """Return the error/tolerance ratio. One changed prediction is always allowed."""
        why = self.what.format(f"{self.changed} of {self.total}")
        return ratio_of(
            max(0, self.changed - 1), self.allowed * self.total, why, "share of changed predictions"
        )


class ErrorRatio(NamedTuple):
    """The error/tolerance ratio of one rule on one sample.

    `ratio` is the error divided by the rule's limit. Above 1, the `rule` fails, and `why` is the
    failure message without the output's name. `noise` is the standard deviation of the ratio's
    logarithm that is due to chance, which is large if few values cause the error. `rows` contains
    the ratio of each row alone, if the rule sums over rows. The `tallies` are summed over all
    samples before they are compared with their limits.
    """

    ratio: float
    why: str | None = None
    rule: str = ""
    noise: float = 0.0
    rows: Array | None = None
    tallies: tuple[Tally, ...] = ()


def ratio_of(error: float, limit: float, why: str, rule: str) -> ErrorRatio:
    """Divide an error by its limit. `why` is kept only if the error exceeds the limit."""
    if error <= limit:
        return ErrorRatio(error / limit if limit else 0.0, None, rule)
    return ErrorRatio(error / limit if limit and error > limit else math.inf, why, rule)


def capped(limit: float) -> float:
    """Cap a relative limit, so that a value that has become 0 fails at any tolerance."""
    return min(limit, _MOST_ERROR)
