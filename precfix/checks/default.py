"""The default check: an error is held against what the output can tell, at three sizes.

The whole output must be close. Its variation must survive, however large an offset lies under it.
And no single value may be wholly wrong, however few such values there are. A part that has a scale
of its own must be as close as the whole.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from precfix.checks.grades import Grade, capped, graded
from precfix.checks.measures import AGREEMENT, Tied, differing, norm, peak, row_sums, unequal
from precfix.checks.parts import Part
from precfix.model.graph.weights import Array

# The limits of the rules for variation and for single values, in tolerances.
_VARIATION, _SINGLE_VALUE = 10.0, 25.0
# Variation is judged from this many degrees of freedom on, and above FP32's own noise.
_FREEDOM, _FP32_NOISE = 3, 2e-6
# A slice has a scale of its own if chance would make it so small less often than this.
_CHANCE = 1e-3
# A class may lose or gain this share of its members, and so many more.
_CLASS_SHARE, _CLASS_SPARE = 0.05, 2
# Masked logits and the like: values this large and this far above all others are set apart.
_SENTINEL, _SENTINEL_GAP = 8192.0, 64.0
# A row this much weaker than the output is reported as if it were that strong.
_WEAKEST_ROW = 1e-4
_POOLED_VALUES, _LONGEST_POOLED_AXIS = 4096, 2**16


class Distance:
    """One float output against its reference, on one sample. `error` is the relative L2 error."""

    def __init__(self, want: Array, got: Array) -> None:
        self._measure(want, got)
        if (apart := sentinels(want)) is not None:
            whole = self.error
            self._measure(np.where(apart, 0, want), np.where(apart, 0, got))
            self.error: float = max(self.error, whole)

    def _measure(self, want: Array, got: Array) -> None:
        self.want, self.wrong = want, got - want
        self._squares = np.square(self.wrong)
        wrong, power = row_sums(self._squares), np.einsum("...i,...i->...", want, want)
        self._power = total = float(power.sum(dtype=np.float64))
        error = math.sqrt(float(wrong.sum(dtype=np.float64)) / (total or 1.0))
        self.error = math.inf if math.isnan(error) else error
        self._rows = wrong, power
        floor = total / power.size * _WEAKEST_ROW**2
        self.worst_row = math.sqrt(np.max(wrong / np.maximum(power, floor))) if total else error

    def rows(self) -> Array:
        """Each row's part of `error`. A strong row counts as one of average strength."""
        wrong, power = (np.ravel(each) for each in self._rows)
        whole = np.maximum(power * np.float64(power.size), self._power or 1.0)
        return np.asarray(np.sqrt(wrong / whole))

    def noise(self) -> float:
        """Estimate how much the grade varies.

        As in `Grade`, from how many values share the error. One alone gives about 0.9.
        """
        wrong = self._squares.reshape(-1)
        total = float(wrong.sum(dtype=np.float64))
        squares = float(np.einsum("i,i->", wrong, wrong, dtype=np.float64))
        return 0.9 * squares / total / total if 0 < total < math.inf else 0.0

    def grades(
        self, tolerance: float, pool: "Pooled", parts: Sequence[Part] = ()
    ) -> Iterator[Grade]:
        """Grade this sample, and add it to `pool`."""
        why = f"has a relative error of {self.error:.2g}"
        yield (whole := graded(self.error, capped(tolerance), why, "relative L2 error"))
        if whole.why or not self._power:
            return
        for axis in self._axes_with_offset():
            want, wrong = self.want.astype(np.float64), self.wrong.astype(np.float64)
            error, signal = (float(side.var(axis).mean()) for side in (wrong, want))
            level = self._power / want.size
            yield _variation(error, signal, level, tolerance, f"along axis {axis}")
        slices = _slices(self.want, self._squares, self._power)
        yield from (each.grade(tolerance) for each in slices)
        pool.add(self, slices)
        for part in (part for part in parts if part.is_in(self.want)):
            error = norm(part.of(self.wrong)) / part.norm(self.want)
            why = f"has a relative error of {error:.2g} in its smaller values, at {part},"
            yield graded(error, capped(tolerance), why, "relative L2 error of a part")

    def _axes_with_offset(self) -> Iterator[int]:
        """Along the others, the limit on the whole error is the stricter one."""
        for axis, length in enumerate(self.want.shape):
            if self.want.size - self.want.size // length >= _FREEDOM:
                offset = np.square(self.want.sum(axis), dtype=np.float64).sum() / length
                if offset > 0.9 * self._power:
                    yield axis


def _variation(wrong: float, signal: float, level: float, tolerance: float, where: str) -> Grade:
    """Grade the variation, from the error's variance and the reference's variance and power."""
    if signal <= _FP32_NOISE**2 * level:
        return Grade(0.0)
    error = math.sqrt(max(wrong, 0.0) / signal)
    why = f"has an error of {error:.2g} in its variation {where}"
    return graded(error, capped(_VARIATION * tolerance), why, "variation")


@dataclass(frozen=True)
class _Slices:
    """Statistics of an output's slices.

    For each index along `axis`: the peak, the worst error, and how many values are not 0.
    """

    axis: int
    peaks: Array
    worst: Array
    counts: Array
    power: float

    def __add__(self, other: "_Slices") -> "_Slices":
        peaks, worst = np.maximum(self.peaks, other.peaks), np.maximum(self.worst, other.worst)
        counts = self.counts + other.counts
        return _Slices(self.axis, peaks, worst, counts, self.power + other.power)

    def grade(self, tolerance: float) -> Grade:
        scales = self._scales()
        index = int((self.worst / scales).argmax())
        worst, scale = float(self.worst[index]), float(scales[index])
        why = (
            f"is wrong at index {index} of axis {self.axis}, by {worst:.2g} on a scale of "
            f"{scale:.3g},"
        )
        return graded(worst / scale, capped(_SINGLE_VALUE * tolerance), why, "single values")

    def _scales(self) -> Array:
        """The output's peak, but for slices that are too small for chance, alone or as a group.

        So scores beside boxes have a scale of their own. Below 1, none is told from another.
        """
        scales = np.full(len(self.peaks), top := float(self.peaks.max()))
        if top <= 1:
            return scales
        filled = np.flatnonzero(self.counts)
        order = filled[self.peaks[filled].argsort()]
        peaks, counts = np.maximum(self.peaks[order], 1), self.counts[order]
        # Logarithms of chances: that one value is so small, and that the first so many slices are.
        small = np.log(np.minimum(1, peaks / math.sqrt(self.power / counts.sum())))
        sizes = np.arange(1, len(order) + 1)
        groups = small * counts.cumsum() + np.log(sizes[::-1] / sizes).cumsum()
        if groups[last := groups.argmin()] < math.log(_CHANCE):
            scales[order[: last + 1]] = peaks[last]
        alone = small * counts < math.log(_CHANCE / len(order))
        scales[order[alone]] = peaks[alone]
        return scales


def _slices(want: Array, squares: Array, power: float) -> list[_Slices]:
    axes = [axis for axis, length in enumerate(want.shape) if length > 1]
    if not axes:
        return []
    peaks = _along_each_axis(np.maximum, np.abs(want).squeeze())
    worst = map(np.sqrt, _along_each_axis(np.maximum, squares.squeeze()))
    counts = _along_each_axis(np.add, (want != 0).squeeze())
    return [_Slices(*each, power) for each in zip(axes, peaks, worst, counts, strict=True)]


def _along_each_axis(operation: np.ufunc, values: Array) -> list[Array]:
    """Compute, for each axis, the reduction over all the others."""
    if values.ndim == 1:
        return [values.astype(np.float64)]
    first = operation.reduce(values.reshape(len(values), -1), axis=1)
    return [first.astype(np.float64), *_along_each_axis(operation, operation.reduce(values))]


class Pooled:
    """One output over all samples, which are one more axis. Its memory does not grow with them."""

    def __init__(self) -> None:
        self._slices: dict[tuple[int, int], _Slices] = {}
        # By shape: the count, and the sums and squares of some values and of their errors.
        self._moments: dict[tuple[int, ...], tuple[int, Array]] = {}

    def add(self, distance: Distance, slices: list[_Slices]) -> None:
        for new in (each for each in slices if len(each.peaks) <= _LONGEST_POOLED_AXIS):
            key = new.axis, len(new.peaks)
            self._slices[key] = self._slices[key] + new if key in self._slices else new
        shape, size = distance.want.shape, distance.want.size
        places = np.linspace(0, size - 1, min(size, _POOLED_VALUES)).astype(np.int64)
        values = np.array([distance.wrong.flat[places], distance.want.flat[places]], np.float64)
        count, sums = self._moments.get(shape, (0, np.zeros(())))
        self._moments[shape] = count + 1, sums + np.array([values, values**2])

    def grades(self, tolerance: float) -> Iterator[Grade]:
        yield from (each.grade(tolerance) for each in self._slices.values())
        freedom, variances, level = 0, np.zeros(2), 0.0
        for count, (sums, squares) in self._moments.values():
            freedom += (count - 1) * sums.shape[1]
            variances += (squares - sums**2 / count).sum(axis=1)
            level += float(squares[1].sum())
        if freedom >= _FREEDOM:
            yield _variation(variances[0], variances[1], level, tolerance, "between samples")


def integer_grades(want: Array, got: Array, tied: Tied | None) -> tuple[float, list[Grade]]:
    """The share of values that differ, near-ties aside. Each class must keep its members too."""
    wrong = differing(want, got, tied)
    share, whole = unequal(wrong, AGREEMENT)
    if whole.why or not share:
        return share, [whole]
    want, got = want.reshape(-1), got.reshape(-1)
    classes, changes = np.unique(np.concatenate([want[wrong], got[wrong]]), return_counts=True)
    ordered = np.sort(want)
    members = ordered.searchsorted(classes, "right") - ordered.searchsorted(classes)
    ratios = changes / (_CLASS_SHARE * members + _CLASS_SPARE)
    worst = int(ratios.argmax())
    why = f"loses or gains {changes[worst]} of the {members[worst]} values {classes[worst]}"
    return share, [whole, graded(float(ratios[worst]), 1, why, "rare classes")]


def sentinels(values: Array) -> Array | None:
    """Which values are masked logits or the like, if any."""
    if (top := peak(values)) < _SENTINEL:
        return None
    sizes = np.abs(values)
    apart: Array = sizes > top / 4
    rest = float((sizes * ~apart).max())
    return apart if 0 < rest * _SENTINEL_GAP < top else None
