"""The accuracy check: compare a candidate's outputs with the reference, a sample at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precfix.graph.weights import Array
from precfix.results import Accuracy

INTEGER_AGREEMENT = 0.99
# A slice may be this many times further off than the whole output.
_SLICE_LOOSENESS = 10.0
# A slice of few values can be small by chance, so it is judged against the output's own level.
_ENOUGH_VALUES, _ENOUGH_IF_ZEROED, _CHANCE_FLOOR = 8, 3, 5.0
# Values below this are rounding noise, unless the whole output is that small.
_NOISE = 1e-4
# Masked logits and the like: values this large and this far above all others are set apart.
_SENTINEL, _SENTINEL_GAP = 8192.0, 64.0


@dataclass(frozen=True)
class Expected:
    """One sample's reference outputs. `ties` marks integers that rounding may rightly change."""

    outputs: Mapping[str, Any]
    ties: Mapping[str, Array] = field(default_factory=dict)


class Comparison:
    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._errors: dict[str, float] = {}
        self._worst_row = 0.0
        self._samples = 0
        self._failure: tuple[float, str, str] | None = None
        self._pooled: dict[tuple[str, int, int], Array] = {}

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def add(self, sample: str, expected: Expected, actual: Mapping[str, Any]) -> None:
        self._samples += 1
        for name, reference in expected.outputs.items():
            for label, want, got in _pairs(name, reference, actual.get(name)):
                with np.errstate(all="ignore"):
                    error, why = self._compare(label, want, got, expected.ties.get(label))
                self._errors[name] = max(self._errors.get(name, 0.0), error)
                if why and (self._failure is None or error > self._failure[0]):
                    self._failure = error, f"output '{label}' {why} on sample {sample}", sample

    def result(self) -> Accuracy:
        _, failure, sample = self._failure or (0.0, None, None)
        for (name, axis, _), sums in self._pooled.items():
            if not failure and (lost := self._lost_slice(sums, axis)):
                failure = f"output '{name}' {lost} over all samples"
        error = max(self._errors.values(), default=0.0)
        return Accuracy(error, self._worst_row, self._samples, failure, dict(self._errors), sample)

    def _compare(
        self, name: str, want: Array, got: Array | None, ties: Array | None
    ) -> tuple[float, str | None]:
        if got is None or got.shape != want.shape:
            found = "is missing" if got is None else f"has shape {list(got.shape)}"
            return math.inf, f"{found} where the reference has shape {list(want.shape)}"
        if not want.size:
            return 0.0, None
        if want.dtype.kind in "biuOUS":
            wrong = want != got if ties is None else (want != got) & ~ties
            share = float(np.mean(wrong))
            agrees = 1 - share >= INTEGER_AGREEMENT
            return share, None if agrees else f"differs in {share:.1%} of its values"
        want, got = np.array(want, np.float64, ndmin=1), np.array(got, np.float64, ndmin=1)
        finite = np.isfinite(want)
        if (new := np.count_nonzero(finite & ~np.isfinite(got))) > 0:
            return math.inf, f"is NaN or Inf in {new / want.size:.1%} of its values"
        if not finite.all():
            if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
                return math.inf, "differs where the reference is infinite"
            want[~finite] = got[~finite] = 0
        return self._compare_finite(name, want, got)

    def _compare_finite(self, name: str, want: Array, got: Array) -> tuple[float, str | None]:
        error = _relative_error(want, got)
        if (apart := _sentinels(want)) is not None:
            want[apart] = got[apart] = 0
            error = max(error, _relative_error(want, got))
        wrong, power = np.square(got - want), np.square(want)
        level = math.sqrt(power.mean())
        row_power = np.maximum(power.sum(axis=-1), want.shape[-1] * (_NOISE * level) ** 2)
        worst_row = np.sqrt(np.max(wrong.sum(axis=-1) / row_power)) if level else error
        self._worst_row = max(self._worst_row, float(worst_row))
        if error > self._tolerance:
            return error, f"has a relative error of {error:.2g}"
        noise = min(_NOISE, self._tolerance * level) + 1e-6 * level
        parts = (wrong, power, power > noise**2, got != 0)
        lost = None
        for axis, length in enumerate(want.shape):
            others = tuple(i for i in range(want.ndim) if i != axis)
            count = want.size / length
            floors = [np.full(length, count * floor**2) for floor in (noise, level)]
            sums = np.array([*(part.sum(axis=others) for part in parts), *floors])
            key = name, axis, length
            self._pooled[key] = self._pooled.get(key, 0) + sums
            lost = lost or self._lost_slice(sums, axis)
        return error, lost

    def _lost_slice(self, sums: Array, axis: int) -> str | None:
        wrong, power, significant, nonzero, noise, level = sums
        sure = significant >= np.where(nonzero > 0, _ENOUGH_VALUES, _ENOUGH_IF_ZEROED)
        floor = np.where(sure, np.sqrt(noise), _CHANCE_FLOOR * self._tolerance * np.sqrt(level))
        bound = min(0.5, _SLICE_LOOSENESS * self._tolerance) if self._tolerance < 0.5 else math.inf
        with np.errstate(all="ignore"):
            lost = np.flatnonzero(np.sqrt(wrong) > bound * np.sqrt(power) + floor)
            if not lost.size:
                return None
            error = float(np.sqrt(wrong[lost[0]] / power[lost[0]]))
        return f"is wrong at index {lost[0]} of axis {axis}, with a relative error of {error:.2g},"


def _relative_error(want: Array, got: Array) -> float:
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0))


def _sentinels(values: Array) -> Array | None:
    sizes = np.abs(values)
    if (peak := sizes.max()) < _SENTINEL:
        return None
    apart: Array = sizes > peak / 4
    rest = sizes.max(initial=0.0, where=~apart)
    return apart if 0 < rest * _SENTINEL_GAP < peak else None


def _pairs(name: str, want: Any, got: Any) -> Iterator[tuple[str, Array, Array | None]]:
    """Match up the arrays of an output, which may be a sequence, a map or absent."""
    if isinstance(want, dict):
        found = [got.get(key) for key in want] if isinstance(got, dict) else None
        yield from _pairs(name, list(want.values()), found)
    elif isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            yield name, np.zeros(len(want)), None
            return
        for index, items in enumerate(zip(want, got, strict=True)):
            yield from _pairs(f"{name}[{index}]", *items)
    elif want is not None:
        yield name, np.asarray(want), None if got is None else np.asarray(got)
