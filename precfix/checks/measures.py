"""Error measures that compare one array with its reference."""

import math
from dataclasses import dataclass

import numpy as np

from precfix.checks.ratios import ErrorRatio, ratio_of
from precfix.model.graph.weights import Array

AGREEMENT = 0.99
# If the largest magnitude is within this range, squares and their sums fit in float32.
_SINGLE_PRECISION = (1e-6, 1e12)


def is_exact(values: Array) -> bool:
    """Whether the values are integers, booleans or text, which have no rounding error."""
    return values.dtype.kind in "biuOUS"


def non_finite(want: Array, got: Array) -> str | None:
    """Return a failure message if NaN and Inf differ from those of the reference."""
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
    """Convert both arrays to one float type, with 0 where the reference is not finite.

    The results may be the given arrays themselves, so do not modify them.
    """
    low, high = _SINGLE_PRECISION
    single = want.dtype == np.float32 and low < peak(want) < high and peak(got) < high
    dtype = np.float32 if single else np.float64
    want, got = np.atleast_1d(np.asarray(want, dtype)), np.atleast_1d(np.asarray(got, dtype))
    if not single and not (finite := np.isfinite(want)).all():
        return np.where(finite, want, 0), np.where(finite, got, 0)
    return want, got


@dataclass(frozen=True)
class Tied:
    """The flat positions at which a near-tie may change an integer, and the allowed values."""

    positions: Array
    values: Array


def differing(want: Array, got: Array, tied: Tied | None) -> Array:
    """Return a flat mask of the values that differ, not counting near-ties."""
    wrong: Array = np.ravel(want != got)
    if tied is not None:
        wrong[tied.positions[np.isin(np.ravel(got)[tied.positions], tied.values)]] = False
    return wrong


def unequal(wrong: Array, least: float) -> tuple[float, ErrorRatio]:
    """Return the share of values that differ, and its error/tolerance ratio."""
    share = float(np.count_nonzero(wrong) / wrong.size)
    why = f"differs in {share:.1%} of its values"
    return share, ratio_of(share, 1 - least + 1e-12, why, "mismatch rate")


def absolute_error_ratio(want: Array, got: Array, limit: float) -> ErrorRatio:
    """Return the error/tolerance ratio of the maximum absolute error."""
    error = peak(got - want)
    why = f"has an absolute error of {error:.3g} (the limit is {limit:g})"
    return ratio_of(error, limit, why, "maximum absolute error")


def row_sums(values: Array) -> Array:
    """Sum each row. `einsum` is several times faster than `sum` on short rows."""
    sums: Array = np.einsum("...i->...", values)
    return sums


def as_rows(values: Array) -> Array:
    """View an array as rows. Rows run along the last axis that is longer than 1."""
    return values.reshape(-1, next((size for size in values.shape[::-1] if size > 1), 1))


def cosine_ratio(want: Array, got: Array, least: float) -> ErrorRatio:
    """Return the error/tolerance ratio of the row with the lowest cosine similarity.

    The ratio compares angles, which grow linearly with the error. A row of zeros must stay zero.
    """
    want, got = as_rows(want).astype(np.float64), as_rows(got).astype(np.float64)
    a, b = np.sqrt(row_sums(want * want)), np.sqrt(row_sums(got * got))
    cosine = float(np.where(a * b > 0, row_sums(want * got) / (a * b), a == b).min())
    why = f"has a row with a cosine similarity of {cosine:.6g} (the minimum is {least:g})"
    return ratio_of(
        math.acos(np.clip(cosine, -1, 1)), math.acos(least - 1e-12), why, "cosine similarity"
    )


@dataclass(frozen=True)
class Spread:
    """How a random output varies between runs: the largest distance, and the range of norms."""

    farthest: float
    least_norm: float
    largest_norm: float

    def exceeded(self, want: Array, got: Array, tolerance: float) -> str | None:
        """Return a failure message if `got` differs by more than the runs vary."""
        slack = tolerance * self.largest_norm
        margin = 4 * (self.largest_norm - self.least_norm) + 10 * slack
        close = norm(got - want) <= 3 * self.farthest + slack
        if close and self.least_norm - margin <= norm(got) <= self.largest_norm + margin:
            return None
        return "is further from the reference than its randomness explains"


def norm(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())
