"""Compare outputs as sets of rows, where NMS, TopK or NonZero selected and ordered the rows.

Outputs that describe the same rows, such as boxes, scores and labels, form one table and are
matched together. How many rows may appear, disappear or move is measured by running the reference
with noise.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from precfix.checks.measures import AGREEMENT, is_exact
from precfix.model.graph.weights import Array

Outputs = Mapping[str, Array]
# The largest distance between matched rows, in multiples of the tolerance. The matched rows are
# then checked as usual.
_REACH = 10.0
# Above this many pairs, rows that are each other's nearest are paired first.
_MANY_PAIRS, _MOST_PAIRS = 10**6, 10**7
_MOST_COLUMNS = 64
# If noise changes more than this share of the rows, the ties are exact ones, and no more rows are
# excused.
_MOST_EXCUSED = 0.25
_SMALLEST_SCALE = 1e-3
_APART = 1e3  # the distance between unequal integers


@dataclass(frozen=True)
class Matching:
    """Pairs of rows, in the reference's order, and how many rows each side has."""

    ours: Array
    theirs: Array
    distances: Array
    counts: tuple[int, int]

    def missing(self, within: float = math.inf) -> Array:
        """Return a mask of the reference's rows that have no match `within` this distance."""
        found = np.ones(self.counts[0], bool)
        found[self.ours[self.distances <= within]] = False
        return found

    @property
    def extra(self) -> int:
        return self.counts[1] - self.theirs.size

    @property
    def shift(self) -> int:
        """The largest change in position among the matched rows."""
        ranks = self.theirs.argsort().argsort()
        return int(np.abs(ranks - np.arange(ranks.size)).max(initial=0))


@dataclass(frozen=True, eq=False)
class RowSet:
    """Outputs whose rows belong together.

    `axes` gives each output's row axis. If `batched`, the axes before it are batch axes, and rows
    are matched only within one batch item. Because of near-ties, up to `missing` of the `loose`
    rows may disappear, `extra` rows may appear, and a row may move by `shift` positions.
    """

    axes: Mapping[str, int]
    batched: bool
    tolerance: float
    shift: float = 0
    loose: frozenset[int] = frozenset()
    missing: int = 0
    extra: int = 0

    def widened(self, want: Outputs, noisy: Iterable[Outputs]) -> "RowSet":
        """Return a copy that allows every change seen in the `noisy` runs of the reference."""
        table = self
        for found in filter(None, (self.match(want, run) for run in noisy)):
            gone = np.flatnonzero(found.missing(self.tolerance))
            most = max(2, int(_MOST_EXCUSED * found.counts[0]))
            table = replace(
                table,
                shift=max(table.shift, 2 * found.shift),
                loose=table.loose.union(gone.tolist()),
                missing=max(table.missing, min(most, gone.size)),
                extra=max(table.extra, min(most, found.extra)),
            )
        return table

    def only(self, names: Iterable[str]) -> "RowSet":
        return replace(self, axes={name: self.axes[name] for name in names if name in self.axes})

    def fault(self, found: Matching) -> str | None:
        """Return a failure message if the rows differ by more than near-ties explain."""
        missing = np.flatnonzero(found.missing())
        firm = np.count_nonzero(~np.isin(missing, list(self.loose)))
        spare = min(int((1 - AGREEMENT) * found.counts[0]), len(self.loose))
        if firm > spare or missing.size > self.missing + spare:
            return f"is missing {missing.size} of the reference's {found.counts[0]} rows"
        if found.extra > self.extra + spare:
            return f"has {found.extra} rows that are not among the reference's {found.counts[0]}"
        return "has its rows in a different order" if found.shift > self.shift else None

    def paired(self, name: str, want: Array, got: Array, found: Matching) -> tuple[Array, Array]:
        """Return the matched rows of one output, without those that a near-tie replaced."""
        replaced = (found.distances > self.tolerance) & np.isin(found.ours, list(self.loose))
        kept = ~replaced | (np.count_nonzero(replaced) > self.missing)
        return self._rows(name, want)[found.ours[kept]], self._rows(name, got)[found.theirs[kept]]

    def match(self, want: Outputs, got: Outputs) -> Matching | None:
        """Pair the rows. Return None if the shapes differ in more than the number of rows."""
        lengths = set()
        for name, axis in self.axes.items():
            a, b = want[name].shape, np.shape(got.get(name, ()))
            if len(a) != len(b) or a[:axis] + a[axis + 1 :] != b[:axis] + b[axis + 1 :]:
                return None
            lengths.add(b[axis])
        if len(lengths) != 1:
            return None
        ours, theirs = self._features(want, got)
        first, second = _pairs(ours, theirs, self.tolerance)
        distances = _distances(ours[first], theirs[second])
        near = np.flatnonzero(distances <= _REACH * self.tolerance)
        near = near[first[near].argsort()]
        return Matching(first[near], second[near], distances[near], (len(ours), len(theirs)))

    def _rows(self, name: str, values: Array) -> Array:
        axis = self.axes[name]
        if not self.batched:
            return np.moveaxis(values, axis, 0)
        return values.reshape(math.prod(values.shape[: axis + 1]), *values.shape[axis + 1 :])

    def _features(self, want: Outputs, got: Outputs) -> tuple[Array, Array]:
        """Return both sides' rows, scaled so that all columns and float outputs weigh equally."""
        sides: tuple[list[Array], list[Array]] = [], []
        floats = sum(not is_exact(want[name]) for name in self.axes)
        for name in self.axes:
            a, b = (_columns(self._rows(name, side[name])) for side in (want, got))
            scale = 1 / _APART if is_exact(want[name]) else _scale(a) * math.sqrt(floats)
            sides[0].append(a / scale)
            sides[1].append(b / scale)
        name, axis = next(iter(self.axes.items()))
        for side, values in zip(sides, (want[name], got[name]), strict=True):
            items = np.arange(len(side[0])) // max(1, values.shape[axis])
            side.append(items[:, None] * _APART * self.batched)
        return np.hstack(sides[0]), np.hstack(sides[1])


def _columns(rows: Array) -> Array:
    """Return the columns that identify a row. Of wide rows, only some columns are used."""
    width = math.prod(rows.shape[1:])
    chosen = np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).astype(int)
    columns = rows.reshape(len(rows), width)[:, chosen].astype(np.float64)
    return np.clip(np.nan_to_num(columns), -1e38, 1e38)


def _scale(columns: Array) -> Array:
    """Return the column scales that give the average row a length of 1."""
    level = np.sqrt(np.square(columns).sum(axis=0) / max(1, len(columns)))
    scale: Array = np.maximum(level, _SMALLEST_SCALE) * math.sqrt(columns.shape[1])
    return scale


def _distances(ours: Array, theirs: Array) -> Array:
    distances: Array = np.linalg.norm(ours - theirs, axis=1)
    return distances


def _pairs(ours: Array, theirs: Array, tolerance: float) -> Sequence[Array]:
    """Return the indices of the row pairs that minimize the total distance."""
    first, second = np.arange(len(ours)), np.arange(len(theirs))
    if ours.shape == theirs.shape and (_distances(ours, theirs) <= tolerance / _REACH).all():
        return first, second
    settled = np.zeros((2, 0), int)
    if first.size * second.size > _MANY_PAIRS:
        reach = _REACH * tolerance
        forth = KDTree(theirs).query(ours, distance_upper_bound=reach)[1]
        back = KDTree(ours).query(theirs, distance_upper_bound=reach)[1]
        mutual = np.append(back, -1)[forth] == first
        settled = np.array([first[mutual], forth[mutual]])
        first = first[~mutual & (forth < len(theirs))]
        second = np.setdiff1d(second[back < len(ours)], settled[1])
    if first.size * second.size > _MOST_PAIRS:
        return settled[0], settled[1]
    costs = np.minimum(cdist(ours[first], theirs[second]), 2 * _REACH * tolerance)
    # Equal rows, such as padding, keep their places.
    rows, columns = linear_sum_assignment(costs + 1e-12 * np.subtract.outer(first, second) ** 2.0)
    return np.append(settled[0], first[rows]), np.append(settled[1], second[columns])
