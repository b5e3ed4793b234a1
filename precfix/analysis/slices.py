"""Find a part of an output that is wrong although the whole is close, such as scores beside boxes.

A slice is all the values at one index of one axis. It may be `_LOOSENESS` times further off than
the whole, plus a floor. The floor is what keeps honest rounding from failing: a slice of few
values can be small by chance, and its error then comes from the larger values around it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precfix.analysis.score import Grade, graded
from precfix.graph.weights import Array

_LOOSENESS = 10.0
# A slice of at least this share of the average power cannot hide from the overall error, so it only
# must not be lost. Healthy transformers have single tokens that rounding moves by a fifth.
_ORDINARY_POWER, _ORDINARY_LOOSENESS = 1 / 16, 50.0
# With this many values above the noise, a slice is not small by chance.
_ENOUGH_VALUES, _ENOUGH_IF_GONE = 8, 3
# Other slices may be off by this many tolerances of the output's own level.
_CHANCE_FLOOR = 5.0
# Values below this are rounding noise, unless the whole output is that small.
_NOISE = 1e-4
# Scores lie in 0..1, beside values of this size or more. A change of this much matters in one.
_FAR_LARGER, _SCORE_STEP = 16.0, 0.01
# Rounding stays within this many deviations, and zeroes fewer than one slice in so many.
_DEVIATIONS, _SURVIVORS = 6.0, 16


@dataclass(frozen=True)
class Slices:
    """Sums for each slice along one axis. They add up over samples.

    `wrong` and `power` sum the squares of errors and of values. `noise` and `level` are what
    `power` would be for a slice of noise, and for an average slice.
    """

    axis: int
    wrong: Array
    power: Array
    significant: Array
    nonzero: Array
    noise: float
    level: float

    def __add__(self, other: "Slices") -> "Slices":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return Slices(**{**sums, "axis": self.axis})

    def grade(self, tolerance: float) -> Grade:
        """That of the slice which is nearest to what it is allowed, or furthest beyond."""
        if tolerance >= 0.5:
            return Grade(0.0)
        ordinary = self.power >= _ORDINARY_POWER * self.level
        bound = np.minimum(0.5, np.where(ordinary, _ORDINARY_LOOSENESS, _LOOSENESS) * tolerance)
        chance = _CHANCE_FLOOR * tolerance * math.sqrt(self.level)
        floors = np.maximum(self._floors(chance), min(math.sqrt(self.noise), chance))
        allowed = bound * np.sqrt(self.power) + floors
        with np.errstate(all="ignore"):
            worst = int(np.nan_to_num(np.sqrt(self.wrong) / allowed).argmax())
        wrong, power = float(self.wrong[worst]), float(self.power[worst])
        error = f"a relative error of {math.sqrt(wrong / power):.2g}" if power else "0 expected"
        why = f"is wrong at index {worst} of axis {self.axis}, with {error},"
        return graded(math.sqrt(wrong), float(allowed[worst]), why)

    def _floors(self, chance: float) -> Array:
        power, significant, nonzero = self.power, self.significant, self.nonzero
        noise, floors = math.sqrt(self.noise), np.full(power.size, chance)
        gone = np.abs(self.wrong - power) <= 0.02 * power
        # Many small values with a few peaks, as in the scores of a class that is seldom seen.
        floors[nonzero >= _ENOUGH_VALUES] = min(chance, max(noise, 2 * _SCORE_STEP))
        scores = (power > _SCORE_STEP**2) & (power <= significant)
        if scores.any() and (rounding := self._rounding_of_large_values()) is not None:
            allowed = np.maximum(2 * _SCORE_STEP, _DEVIATIONS * rounding * np.sqrt(nonzero))
            floors[scores] = np.minimum(floors, allowed)[scores]
            sparse = (self.significant < _ENOUGH_VALUES) & (self.power > _SCORE_STEP**2)
            if np.count_nonzero(scores & gone) * _SURVIVORS >= np.count_nonzero(sparse):
                floors[scores & gone] = 0
        floors[significant >= np.where(gone, _ENOUGH_IF_GONE, _ENOUGH_VALUES)] = noise
        return floors

    def _rounding_of_large_values(self) -> float | None:
        """The error of one value in the strong slices, if they are far larger than scores."""
        strong = self.power >= min(self.level, self.power.max())
        count = float(self.nonzero[strong].sum())
        if self.power[strong].sum() < count * _FAR_LARGER**2:
            return None
        return math.sqrt(self.wrong[strong].sum() / count)


def slices(wrong: Array, power: Array, tolerance: float) -> Iterator[Slices]:
    """Along each axis that is longer than 1. The arguments are squared errors and values."""
    level = math.sqrt(power.mean())
    noise = min(_NOISE, tolerance * level) + 1e-6 * level
    axes = [axis for axis, length in enumerate(power.shape) if length > 1]
    counts = ((power > least).astype(np.float32) for least in (noise**2, 0))
    sums = [_along_each_axis(part.squeeze()) for part in (wrong, power, *counts)] if axes else []
    for axis, (a, b, c, d) in zip(axes, zip(*sums, strict=True), strict=True):
        size = power.size // power.shape[axis]
        yield Slices(axis, a, b, c, d, size * noise**2, size * level**2)


def row_sums(values: Array) -> Array:
    """`einsum` is several times faster than `sum` on short rows."""
    sums: Array = np.einsum("...i->...", values)
    return sums


def _along_each_axis(values: Array) -> list[Array]:
    if values.ndim == 1:
        return [values]
    columns = np.einsum("ij->j", values.reshape(-1, values.shape[-1]))
    return [*_along_each_axis(row_sums(values)), columns]
