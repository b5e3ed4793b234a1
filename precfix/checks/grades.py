"""Grade an error against its limit."""

import math
from typing import NamedTuple

from precfix.graph.weights import Array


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
