"""Ways to hold one array against its reference. Each gives a `Grade`."""

import math
from dataclasses import dataclass

import numpy as np

from precfix.analysis.score import Grade, graded
from precfix.analysis.slices import Slices, row_sums, slices
from precfix.graph.weights import Array

AGREEMENT = 0.99
# Masked logits and the like: values this large and this far above all others are set apart.
_SENTINEL, _SENTINEL_GAP = 8192.0, 64.0
# Between these peaks, squares and their sums fit in float32.
_SINGLE_PRECISION = (1e-6, 1e12)
# A row this much weaker than the output is judged as if it were that strong.
_WEAKEST_ROW = 1e-4
_FEW = 3
_FP16_STEP = 2**-10


def is_exact(values: Array) -> bool:
    return values.dtype.kind in "biuOUS"


def non_finite(want: Array, got: Array) -> str | None:
    if is_exact(got) or (np.isfinite(got).all() and np.isfinite(want).all()):
        return None
    finite = np.isfinite(want)
    if new := np.count_nonzero(finite & ~np.isfinite(got)):
        return f"is NaN or Inf in {new / want.size:.1%} of its values"
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return "differs where the reference is infinite"
    return None


def peak(values: Array) -> float:
    return max(float(values.max()), -float(values.min()))


def as_numbers(want: Array, got: Array) -> tuple[Array, Array]:
    """Both in one float type, with 0 where both are infinite. The arrays may be the given ones."""
    low, high = _SINGLE_PRECISION
    single = want.dtype == np.float32 and low < peak(want) < high and peak(got) < high
    dtype = np.float32 if single else np.float64
    want, got = np.atleast_1d(np.asarray(want, dtype)), np.atleast_1d(np.asarray(got, dtype))
    if not single and not (finite := np.isfinite(want)).all():
        return np.where(finite, want, 0), np.where(finite, got, 0)
    return want, got


class Distance:
    """The relative L2 error of an output, of its worst row, and of its slices."""

    error: float
    worst_row: float

    def __init__(self, want: Array, got: Array) -> None:
        self._square(want, got)
        if (apart := _sentinels(want)) is not None:
            whole = self.error
            self._square(np.where(apart, 0, want), np.where(apart, 0, got))
            self.error = max(self.error, whole)

    def _square(self, want: Array, got: Array) -> None:
        self._wrong, self._power = got - want, np.square(want)
        np.square(self._wrong, out=self._wrong)
        wrong, power = row_sums(self._wrong), row_sums(self._power)
        total = float(power.sum(dtype=np.float64))
        error = math.sqrt(float(wrong.sum(dtype=np.float64)) / (total or 1.0))
        self.error = math.inf if math.isnan(error) else error
        floor = total / power.size * _WEAKEST_ROW**2
        self.worst_row = math.sqrt(np.max(wrong / np.maximum(power, floor))) if total else error

    def noise(self) -> float:
        """As in `Grade`, from how many values share the error. One alone gives about 0.9."""
        wrong = self._wrong.reshape(-1)
        total = float(wrong.sum(dtype=np.float64))
        squares = float(np.einsum("i,i->", wrong, wrong, dtype=np.float64))
        return 0.9 * squares / total / total if 0 < total < math.inf else 0.0

    def slices(self, tolerance: float) -> list[Slices]:
        return list(slices(self._wrong, self._power, tolerance))


def _sentinels(values: Array) -> Array | None:
    if (top := peak(values)) < _SENTINEL:
        return None
    sizes = np.abs(values)
    apart: Array = sizes > top / 4
    rest = float((sizes * ~apart).max())
    return apart if 0 < rest * _SENTINEL_GAP < top else None


@dataclass(frozen=True)
class Tied:
    """Flat positions at which rounding may rightly change an integer, and to which values."""

    positions: Array
    values: Array


def unequal(want: Array, got: Array, tied: Tied | None, least: float) -> tuple[float, Grade]:
    """The share of values that differ, near-ties aside, and its grade."""
    wrong, flat = np.ravel(want != got), np.ravel(got)
    if tied is not None:
        wrong[tied.positions[np.isin(flat[tied.positions], tied.values)]] = False
    count = np.count_nonzero(wrong)
    share = float(count / wrong.size)
    grade = graded(share, 1 - least + 1e-12, f"differs in {share:.1%} of its values")
    # An empty mask is 99% equal to one with a small object.
    if not grade.why and count >= _FEW and (flat == flat[0]).all():
        why = f"is {flat[0]} throughout, which is wrong for {count} of its values"
        return share, Grade(math.inf, why)
    return share, grade


def too_far(want: Array, got: Array, limit: float) -> Grade:
    error = peak(got - want)
    return graded(error, limit, f"has an absolute error of {error:.3g}, over {limit:g},")


def _rows(values: Array) -> Array:
    """Rows run along the last axis that is longer than 1."""
    return values.reshape(-1, next((size for size in values.shape[::-1] if size > 1), 1))


def turned_away(want: Array, got: Array, least: float) -> Grade:
    """The cosine of the worst row, graded by its angle. A row of zeros must stay one."""
    want, got = _rows(want).astype(np.float64), _rows(got).astype(np.float64)
    a, b = np.sqrt(row_sums(want * want)), np.sqrt(row_sums(got * got))
    cosine = float(np.where(a * b > 0, row_sums(want * got) / (a * b), a == b).min())
    why = f"has a row with a cosine of {cosine:.6g}, under {least:g},"
    return graded(math.acos(np.clip(cosine, -1, 1)), math.acos(least - 1e-12), why)


def other_top(want: Array, got: Array, k: int, least: float, tolerance: float) -> Grade:
    """Each row's k largest must be among the reference's, or nearly tied with the last of them.

    A row's ratio is the largest share of its gap to the kth that any other value has made up.
    """
    dtype = np.result_type(want, np.float32)
    want, got = _rows(np.asarray(want, dtype)), _rows(np.asarray(got, dtype))
    k = max(1, min(k, want.shape[1] - 1))  # all of a short row would always agree
    middle = want.shape[1] // 2
    ranked = np.partition(want, [middle, -k], axis=1)
    last, best = ranked[:, -k], ranked[:, -k:].max(axis=1)
    spread = np.minimum(best - ranked[:, middle], np.abs(best) + np.abs(last))
    slack = np.nan_to_num(np.maximum(tolerance * spread, np.abs(last) * _FP16_STEP), posinf=0)
    outside = want < (last - slack)[:, None]
    kth = np.partition(np.where(outside, -np.inf, got), -k, axis=1)[:, -k, None]
    closed = np.nan_to_num(1 - (kth - got) / (last[:, None] - want))
    # A value that ties with the kth could be picked.
    closed = np.where(got >= kth, np.maximum(closed, 1 + 1e-3), np.minimum(closed, 1))
    ratios = np.sort(closed.max(axis=1, where=outside, initial=0))
    spared = int((1 - least + 1e-12) * len(ratios))
    why = f"has another top {k} in {np.mean(ratios > 1):.1%} of its rows"
    return graded(float(ratios[max(0, len(ratios) - 1 - spared)]), 1, why)


@dataclass(frozen=True)
class Spread:
    """How a random output varies between draws: the farthest draw, and the range of their norms."""

    farthest: float
    least_norm: float
    largest_norm: float

    def exceeded(self, want: Array, got: Array, tolerance: float) -> str | None:
        slack = tolerance * self.largest_norm
        margin = 4 * (self.largest_norm - self.least_norm) + 10 * slack
        close = norm(got - want) <= 3 * self.farthest + slack
        if close and self.least_norm - margin <= norm(got) <= self.largest_norm + margin:
            return None
        return "is further from the reference than its randomness explains"


def norm(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())
