"""Notice rare rows that err far more than the others of their output.

In some models a token near a threshold amplifies rounding many times. A sample's grade averages
over its rows, so the grades look steady until a far worse row comes. The samples hold thousands of
rows, and the worst of those hint at it. That is too unsure to choose layers by, but enough to
withhold the promise for new inputs.
"""

import numpy as np

from precfix.graph.weights import Array

# Among fewer rows, a bad one shows in its sample's grade.
_MANY_ROWS = 256
# The worst few rows are outliers by as much as they exceed twice the row of the usual rank.
_WORST, _USUAL_RANK = 4, 32


class Outliers:
    """The two largest errors at each place of one output, over independent samples."""

    def __init__(self) -> None:
        self._largest = np.zeros((2, 0), np.float32)

    def add(self, rows: Array) -> None:
        """`rows` has the grade that each row's error would give its sample by itself."""
        if len(rows) < _MANY_ROWS:
            return
        more = max(0, len(rows) - self._largest.shape[1])
        self._largest = np.pad(self._largest, [(0, 0), (0, more)])
        first, second = self._largest[:, : len(rows)]
        np.maximum(second, np.minimum(first, rows), out=second)
        np.maximum(first, rows, out=first)

    def may_fail(self, times: float) -> bool:
        """Whether one row may exceed the limit, among so many `times` as many inputs.

        Amplification goes with one over the distance to the threshold, so the worst grows in
        proportion to the rows seen. A place that is bad in every sample is no outlier.
        """
        first, second = self._largest
        if not first.size:
            return False
        excess = np.sort(first - second)[-_WORST:].prod() ** (1 / _WORST)
        return bool(times * (excess - 2 * np.sort(first)[-_USUAL_RANK]) > 1)
