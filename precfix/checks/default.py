"""The default check, which measures relative L2, per-axis and per-element error.

The relative L2 error of the whole output must be within the tolerance. So must that of each part
with a smaller scale, such as scores beside pixel coordinates. The relative L2 error after
subtracting the mean has a looser limit, and catches a signal that is lost on top of a large offset.
The limit on the elementwise error catches a few completely wrong values in a large output.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from precfix.checks.measures import AGREEMENT, Tied, differing, norm, peak, row_sums, unequal
from precfix.checks.parts import Part
from precfix.checks.ratios import ErrorRatio, capped, ratio_of
from precfix.model.graph.weights import Array

# Limits in multiples of the tolerance: the relative L2 error after subtracting the mean, and the
# elementwise error.
_VARIATION, _SINGLE_VALUE = 10.0, 25.0
# The error after subtracting the mean is checked only with at least this many degrees of freedom,
# and only if the reference varies by more than FP32's own relative rounding noise.
_FREEDOM, _FP32_NOISE = 3, 2e-6
# A slice has its own scale if the probability of being so small by chance is below this.
_CHANCE = 1e-3
# A class may lose or gain this share of its elements, plus this many elements.
_CLASS_SHARE, _CLASS_SPARE = 0.05, 2
# Values that are at least this large, and this many times larger than all others, are treated as
# mask values, such as the -1e9 of masked logits.
_SENTINEL, _SENTINEL_GAP = 8192.0, 64.0
# When the worst row is reported, a row's norm counts as at least this fraction of the average.
_WEAKEST_ROW = 1e-4
_POOLED_VALUES, _LONGEST_POOLED_AXIS = 4096, 2**16


class Distance:
    """The error of one float output on one sample. `error` is the relative L2 error."""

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
        """Return each row's contribution to `error`.

        A row whose norm is above the average is weighted like an average row.
        """
        wrong, power = (np.ravel(each) for each in self._rows)
        whole = np.maximum(power * np.float64(power.size), self._power or 1.0)
        return np.asarray(np.sqrt(wrong / whole))

    def noise(self) -> float:
        """Estimate `ErrorRatio.noise` from how many values contribute to the error.

        The result is about 0.9 if a single value causes all of the error.
        """
        wrong = self._squares.reshape(-1)
        total = float(wrong.sum(dtype=np.float64))
        squares = float(np.einsum("i,i->", wrong, wrong, dtype=np.float64))
        return 0.9 * squares / total / total if 0 < total < math.inf else 0.0

    def error_ratios(
        self, tolerance: float, pool: "Pooled", parts: Sequence[Part] = ()
    ) -> Iterator[ErrorRatio]:
        """Yield this sample's error/tolerance ratio under each rule, and add it to `pool`."""
        why = f"has a relative L2 error of {self.error:.2g}"
        yield (whole := ratio_of(self.error, capped(tolerance), why, "relative L2 error"))
        if whole.why or not self._power:
            return
        for axis in _axes_with_offset(self.want, self._power):
            want, wrong = self.want.astype(np.float64), self.wrong.astype(np.float64)
            error, signal = (float(side.var(axis).mean()) for side in (wrong, want))
            level = self._power / want.size
            yield _variation(error, signal, level, tolerance, f"along axis {axis}")
        slices = _slices(self.want, self._squares, self._power)
        yield from (each.error_ratio(tolerance) for each in slices)
        pool.add(self, slices)
        for part in (part for part in parts if part.is_in(self.want)):
            error = norm(part.of(self.wrong)) / part.norm(self.want)
            why = f"has a relative L2 error of {error:.2g} in its small-valued slices ({part})"
            yield ratio_of(
                error, capped(tolerance), why, "relative L2 error in the small-valued slices"
            )


def _axes_with_offset(want: Array, power: float) -> Iterator[int]:
    """Yield the axes along which the mean dominates an output whose squares add up to `power`.

    Along the other axes, the limit on the plain relative L2 error is the stricter one.
    """
    for axis, length in enumerate(want.shape):
        if want.size and want.size - want.size // length >= _FREEDOM:
            offset = np.square(want.sum(axis), dtype=np.float64).sum() / length
            if offset > 0.9 * power:
                yield axis


def strictness_of_variation(want: Array) -> float:
    """Return how many times stricter the check after subtracting the mean is than plain L2.

    The result is 1 unless the output is a small signal on top of a large offset.
    """
    power = norm(want) ** 2
    signals = (want.var(axis, dtype=np.float64).mean() for axis in _axes_with_offset(want, power))
    shares = (math.sqrt(signal * want.size / power) for signal in signals)
    return max([1.0, *(1 / (_VARIATION * share) for share in shares if share > _FP32_NOISE)])


def _variation(
    wrong: float, signal: float, level: float, tolerance: float, where: str
) -> ErrorRatio:
    """Return the ratio for the relative L2 error after subtracting the mean.

    `wrong` is the variance of the error. `signal` is the variance of the reference, and `level` is
    its mean square.
    """
    if signal <= _FP32_NOISE**2 * level:
        return ErrorRatio(0.0)
    error = math.sqrt(max(wrong, 0.0) / signal)
    why = f"has a relative L2 error of {error:.2g} after subtracting the mean {where}"
    return ratio_of(
        error, capped(_VARIATION * tolerance), why, "relative L2 error after subtracting the mean"
    )


@dataclass(frozen=True)
class _Slices:
    """Statistics of the slices of an output along one axis.

    The arrays contain each slice's largest magnitude, its largest error, and its number of nonzero
    values.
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

    def error_ratio(self, tolerance: float) -> ErrorRatio:
        scales = self._scales()
        index = int((self.worst / scales).argmax())
        worst, scale = float(self.worst[index]), float(scales[index])
        why = (
            f"has an elementwise error of {worst:.2g} at index {index} of axis {self.axis} "
            f"(on a scale of {scale:.3g})"
        )
        return ratio_of(
            worst / scale, capped(_SINGLE_VALUE * tolerance), why, "maximum elementwise error"
        )

    def _scales(self) -> Array:
        """Return the scale that each slice's error is divided by.

        This is the output's largest magnitude, except for slices or groups of slices that are too
        small to be so by chance, such as scores beside pixel coordinates. Those use their own
        largest magnitude, but at least 1.
        """
        scales = np.full(len(self.peaks), top := float(self.peaks.max()))
        if top <= 1:
            return scales
        filled = np.flatnonzero(self.counts)
        order = filled[self.peaks[filled].argsort()]
        peaks, counts = np.maximum(self.peaks[order], 1), self.counts[order]
        # Log probabilities: `small` that one value is this small, and `groups` that the n smallest
        # slices all are.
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
    """Statistics of one output over all samples, in constant memory.

    The samples are treated as one more axis of the output.
    """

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

    def error_ratios(self, tolerance: float) -> Iterator[ErrorRatio]:
        """Yield the ratios for the elementwise error and for the variation across samples."""
        yield from (each.error_ratio(tolerance) for each in self._slices.values())
        freedom, variances, level = 0, np.zeros(2), 0.0
        for count, (sums, squares) in self._moments.values():
            freedom += (count - 1) * sums.shape[1]
            variances += (squares - sums**2 / count).sum(axis=1)
            level += float(squares[1].sum())
        if freedom >= _FREEDOM:
            yield _variation(variances[0], variances[1], level, tolerance, "across samples")


def integer_ratios(want: Array, got: Array, tied: Tied | None) -> tuple[float, list[ErrorRatio]]:
    """Return the share of integers that differ, and the error/tolerance ratios.

    Near-ties do not count. Each class must also keep most of its elements, however rare it is.
    """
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
    changed, size = changes[worst], members[worst]
    why = f"loses or gains {changed} of the {size} elements of class {classes[worst]}"
    return share, [whole, ratio_of(float(ratios[worst]), 1, why, "per-class mismatch rate")]


def sentinels(values: Array) -> Array | None:
    """Return which elements are mask values, such as masked logits, or None if none are."""
    if (top := peak(values)) < _SENTINEL:
        return None
    sizes = np.abs(values)
    apart: Array = sizes > top / 4
    rest = float((sizes * ~apart).max())
    return apart if 0 < rest * _SENTINEL_GAP < top else None
