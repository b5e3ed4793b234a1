"""Notice rare rows that err far more than the others of their output.

In some models a token near a threshold amplifies rounding many times. A sample's grade averages
over its rows, so the grades look steady until a far worse row comes. The samples hold thousands of
rows, and the worst of those hint at it.
"""

import math
import statistics
from collections.abc import Iterable

import numpy as np

from precfix.graph.weights import Array
from precfix.results import Accuracy

# Among fewer rows, a bad one shows in its sample's grade.
_MANY_ROWS = 256
# Rows are outliers by as much as they exceed these multiples of two errors: that of the row of the
# usual rank, and that of the median sample's worst row, which the samples' grades show already.
_USUAL_RANK, _OVER_USUAL, _OVER_MEDIAN = 32, 6.0, 2.5
# Among many plans, luck alone can make the worst row, and the worst sample, so many times better.
_ROW_LUCK, _SAMPLE_LUCK = 4.0, 1.5


class Outliers:
    """The worst rows of one output, over independent samples."""

    def __init__(self) -> None:
        self._largest = np.zeros(_USUAL_RANK)
        self._by_sample: list[float] = []

    def add(self, rows: Array) -> None:
        """`rows` has the grade that each row's error would give its sample by itself."""
        if len(rows) >= _MANY_ROWS:
            self._largest = np.partition(np.append(self._largest, rows), -_USUAL_RANK)
            self._largest = np.sort(self._largest[-_USUAL_RANK:])
            self._by_sample.append(float(rows.max()))

    def level(self, worst: float) -> float:
        """What the errors of unseen rare rows are proportional to, whatever the plan.

        That is the `worst` sample's grade, unless the worst row is better than luck could make it.
        """
        return min(worst, _ROW_LUCK * float(self._largest[-1]))

    def bound(self, times: float) -> float:
        """The grade that one row may reach, among so many `times` as many inputs.

        Amplification goes with one over the distance to the threshold, so the worst grows in
        proportion to the rows seen.
        """
        median = statistics.median(self._by_sample or [0.0])
        usual = max(_OVER_USUAL * float(self._largest[0]), _OVER_MEDIAN * median)
        return times * max(0.0, math.sqrt(self._largest[-2:].prod()) - usual)


def needed_margin(chosen: Accuracy, others: Iterable[Accuracy]) -> float:
    """How many times below the limit a plan's `row_level` must be. 1 if `chosen` will do.

    A few rows tell this, and each plan rounds them by a new chance, so `others` are averaged in.
    """
    factors = [each.row_bound / (each.row_level or 1.0) for each in (chosen, *others)]
    factor = max(factors[0], statistics.fmean(factors))
    return _SAMPLE_LUCK * factor if factor * chosen.row_level > 1 else 1.0
