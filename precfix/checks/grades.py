"""Grade an error against its limit."""

import math
from typing import NamedTuple

from precfix.model.graph.weights import Array

# At any tolerance, a value may be off by at most this part of its scale.
_MOST_ERROR = 0.5
# Near-ties may go either way, but in all the samples together at most this share of the decisions.
MOST_TIES = 0.25
# A tolerance beyond this widens no near-tie.
WIDEST_TIE = 0.1


class Tally(NamedTuple):
    """How many of a sample's decisions have changed, near-ties included, and how many may.

    `what` completes the sentence "The output ... 3 of 5 ...", with {} for the counts.
    """

    what: str
    changed: int
    total: int
    allowed: float = MOST_TIES

    def joined(self, other: "Tally") -> "Tally":
        return self._replace(changed=self.changed + other.changed, total=self.total + other.total)

    def grade(self) -> "Grade":
        """Any one decision may be a near-tie, however few there are."""
        why = self.what.format(f"{self.changed} of {self.total}")
        return graded(max(0, self.changed - 1), self.allowed * self.total, why, "near-ties")


class Grade(NamedTuple):
    """How near one sample comes to its limit.

    `ratio` is an error over its limit. Beyond 1 the `rule` fails, and `why` says how. `noise` is by
    how much chance alone moves the ratio's logarithm: much, if few values make it.
    `rows` has the ratio of each row by itself, where the rule adds up rows. The `tallies` are added
    up over all samples, and graded then.
    """

    ratio: float
    why: str | None = None
    rule: str = ""
    noise: float = 0.0
    rows: Array | None = None
    tallies: tuple[Tally, ...] = ()


def graded(error: float, limit: float, why: str, rule: str) -> Grade:
    if error <= limit:
        return Grade(error / limit if limit else 0.0, None, rule)
    return Grade(error / limit if limit and error > limit else math.inf, why, rule)


def capped(limit: float) -> float:
    """Keep a relative limit below what a value that is wholly lost would be off by."""
    return min(limit, _MOST_ERROR)
