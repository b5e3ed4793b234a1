"""The accuracy check: compare a candidate's outputs with the reference, a sample at a time."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precfix.analysis import measures
from precfix.analysis.score import Grade, Score, graded
from precfix.analysis.slices import Slices
from precfix.analysis.ties import Leeway
from precfix.analysis.user_checks import OutputFunction, Recording, TaskMetric
from precfix.graph.weights import Array
from precfix.options.checks import Check
from precfix.results import Accuracy
from precfix.samples.store import DERIVED

DEFAULT, RANDOM = Check("default"), Check("random")
# Slices along a longer axis are checked in each sample, but not summed over samples.
_LONGEST_POOLED = 2**16
_FIRM = Leeway()
# An output, the part of it, its error, and its grade.
_Finding = tuple[str, str, float, Grade]
_EXACT = Grade(0.0)


@dataclass(frozen=True)
class Expected:
    """One sample's reference outputs, and what rounding or chance may rightly change in them."""

    outputs: Mapping[str, Any]
    ties: Mapping[str, Leeway] = field(default_factory=dict)


@dataclass(frozen=True)
class Criteria:
    """An output with no entry in `rules` gets the default check, and an ignored one has none.

    Outputs in `any_length` may have another number of rows than the reference.
    `fallback` judges in the metric's place, on samples about which the metric tells nothing.
    """

    tolerance: float
    rules: Mapping[str, tuple[Check, ...]] = field(default_factory=dict)
    functions: Mapping[str, tuple[OutputFunction, ...]] = field(default_factory=dict)
    any_length: frozenset[str] = frozenset()
    metric: TaskMetric | None = None
    fallback: "Criteria | None" = None


class Comparison:
    def __init__(self, criteria: Criteria, uncounted: Collection[str] = ()) -> None:
        """Samples labelled as in `uncounted` must pass, but are no evidence of the next input."""
        self._criteria, self._uncounted = criteria, uncounted
        self._ratios: dict[str, float] = {}
        self._noises: dict[str, float] = {}
        self.least_spread = 0.0  # as in `Score`
        self.worst = 0.0  # the largest ratio of an error to its limit so far
        self._errors: dict[str, float] = {}
        self._worst_row = 0.0
        self._samples = 0
        self._failure: tuple[float, str, str] | None = None
        self._pooled: dict[tuple[str, float, int, int], Slices] = {}
        self._recorded = (Recording(), Recording()) if criteria.metric else None
        self._fallback = Comparison(criteria.fallback, uncounted) if criteria.fallback else None

    @property
    def score(self) -> Score:
        """Of the rules that judge each sample by itself."""
        return self._score(self._ratios)

    def _score(self, ratios: Mapping[str, float]) -> Score:
        counted = (ratio for label, ratio in ratios.items() if label not in self._uncounted)
        noise = sum(self._noises.values()) / max(1, len(self._noises))
        return Score(tuple(counted), max(ratios.values(), default=0.0), self.least_spread, noise)

    @property
    def error(self) -> float:
        return max(self._errors.values(), default=0.0)

    def add(self, sample: str, expected: Expected, actual: Mapping[str, Any]) -> None:
        self._samples += 1
        with np.errstate(all="ignore"):
            findings = list(self._findings(expected, actual))
        derived = sample.startswith(DERIVED)
        if derived and not findings:
            findings = list(_new_non_finite(expected, actual))
        self._ratios.setdefault(sample, 0.0)
        for name, label, error, (ratio, why, noise) in findings:
            if ratio > self._ratios[sample]:
                self._noises[sample] = noise
            self._ratios[sample] = max(self._ratios[sample], ratio)
            self.worst = max(self.worst, ratio)
            self._errors[name] = max(self._errors.get(name, 0.0), error)
            if why and (self._failure is None or error > self._failure[0]):
                self._failure = error, f"output '{label}' {why} on sample {sample}", sample
        if self._recorded and not derived:  # the user has no ground truth for those
            self._recorded[0].add(sample, expected.outputs)
            self._recorded[1].add(sample, actual)
        if self._fallback:
            self._fallback.add(sample, expected, actual)

    def result(self) -> Accuracy:
        _, failure, sample = self._failure or (0.0, None, None)
        for (name, tolerance, _, _), sums in self._pooled.items():
            if not failure and (lost := sums.grade(tolerance).why):
                failure = f"output '{name}' {lost} over all samples"
        ratios = self._ratios
        if not failure and (metric := self._criteria.metric) and self._recorded:
            if metric.tells(self._recorded[0]):
                shared, failure, _ = metric.grade(*self._recorded)
                ratios = {label: max(ratio, shared) for label, ratio in ratios.items()}
            elif self._fallback:
                instead = self._fallback.result()
                failure, sample = instead.failure, instead.failed_sample
                ratios = {k: max(v, self._fallback._ratios[k]) for k, v in ratios.items()}
        score = self._score(ratios)
        return Accuracy(
            error=self.error,
            worst_row_error=self._worst_row,
            samples=self._samples,
            failure=failure,
            by_output=dict(self._errors),
            failed_sample=sample,
            ratio=math.inf if failure and score.worst <= 1 else score.worst,
            bound=score.bound(),
            typical=score.typical,
            spread=score.spread,
            hardest_sample=max(ratios, key=ratios.__getitem__, default=None),
        )

    def _rules(self, name: str) -> tuple[Check, ...]:
        return self._criteria.rules.get(name, (DEFAULT,))

    def _findings(self, expected: Expected, actual: Mapping[str, Any]) -> Iterator[_Finding]:
        judged = [name for name in expected.outputs if self._rules(name)]
        paired, faults = _match_rows(judged, expected, actual)
        for name in judged:
            leeway, got = expected.ties.get(name, _FIRM), actual.get(name)
            parts, sound = list(_parts(name, expected.outputs[name], got)), True
            if name in paired:
                parts, leeway = [(name, *paired[name])], _FIRM
            for label, want, part in parts:
                error, grade = self._compare(name, label, want, part, leeway)
                if grade.why and name in faults:
                    error, grade = min(error, 1.0), Grade(grade.ratio, faults[name])
                sound &= not grade.why
                yield name, label, error, grade
            for function in self._criteria.functions.get(name, ()) if sound else ():
                yield name, name, 0.0, function.grade(expected.outputs[name], got)

    def _compare(
        self, name: str, label: str, want: Array, got: Array | None, leeway: Leeway
    ) -> tuple[float, Grade]:
        rules = self._rules(name)
        if got is None:
            return _broken(f"is missing where the reference has shape {list(want.shape)}")
        if got.shape != want.shape:
            if name in self._criteria.any_length and got.ndim == want.ndim:
                return (0.0, _EXACT) if _is_finite(got, want) else _broken("holds NaN or Inf")
            shapes = f"{list(got.shape)} where the reference has shape {list(want.shape)}"
            return _broken(f"has shape {shapes}")
        if not want.size:
            return 0.0, _EXACT
        if why := measures.non_finite(want, got):
            return _broken(why)
        found = [self._apply(rule, label, want, got, leeway) for rule in rules]
        return max(error for error, _ in found), _worst([grade for _, grade in found])

    def _apply(
        self, rule: Check, label: str, want: Array, got: Array, leeway: Leeway
    ) -> tuple[float, Grade]:
        tolerance = self._criteria.tolerance
        if rule is RANDOM:
            spread = leeway.spread
            why = spread.exceeded(*measures.as_numbers(want, got), tolerance) if spread else None
            return (1.0, Grade(math.inf, why)) if why else (0.0, _EXACT)
        if rule.kind == "equal" or (rule is DEFAULT and measures.is_exact(want)):
            return measures.unequal(want, got, leeway.tied, rule.limit or measures.AGREEMENT)
        if want.dtype.kind in "OUS":
            return 0.0, _EXACT
        numbers = measures.as_numbers(want, got)
        distance, grade = measures.Distance(*numbers), _EXACT
        self._worst_row = max(self._worst_row, distance.worst_row)
        if rule.kind in ("default", "l2"):
            grade = self._closeness(label, distance, rule.limit or tolerance)
        elif rule.kind == "abs":
            grade = measures.too_far(*numbers, rule.limit or 0.0)
        elif rule.kind == "cosine":
            grade = measures.turned_away(*numbers, rule.limit or 1.0)
        elif rule.kind == "top":
            least = rule.limit or measures.AGREEMENT
            grade = measures.other_top(want, got, rule.k or 1, least, tolerance)
        return distance.error, grade._replace(noise=distance.noise())

    def _closeness(self, label: str, distance: measures.Distance, tolerance: float) -> Grade:
        whole = graded(distance.error, tolerance, f"has a relative error of {distance.error:.2g}")
        if whole.why:
            return whole
        grades = [whole]
        for sums in distance.slices(tolerance):
            grades.append(sums.grade(tolerance))
            if sums.power.size <= _LONGEST_POOLED:
                key = label, tolerance, sums.axis, sums.power.size
                self._pooled[key] = self._pooled[key] + sums if key in self._pooled else sums
        return _worst(grades)


def _worst(grades: list[Grade]) -> Grade:
    return max(grades, key=lambda grade: grade.ratio)


def _broken(why: str) -> tuple[float, Grade]:
    return math.inf, Grade(math.inf, why)


def _match_rows(
    names: list[str], expected: Expected, actual: Mapping[str, Any]
) -> tuple[dict[str, tuple[Array, Array]], dict[str, str]]:
    """The rows of each table, side by side. One that does not match is compared as it stands."""
    paired, faults = {}, {}
    tables = (expected.ties.get(name, _FIRM).table for name in names)
    for table in (table.only(names) for table in dict.fromkeys(tables) if table):
        found = table.match(expected.outputs, actual)
        if not found or not all(_is_finite(actual[n], expected.outputs[n]) for n in table.axes):
            continue
        fault = table.fault(found)
        for name in table.axes:
            if fault:
                faults[name] = fault
            else:
                paired[name] = table.paired(name, expected.outputs[name], actual[name], found)
    return paired, faults


def _new_non_finite(expected: Expected, actual: Mapping[str, Any]) -> Iterator[_Finding]:
    """The least check, for a sample that neither a rule nor the metric looks at."""
    for name, reference in expected.outputs.items():
        for label, want, got in _parts(name, reference, actual.get(name)):
            if got is not None and not _is_finite(got, want):
                yield name, label, *_broken("holds NaN or Inf")


def _is_finite(got: Array, want: Array | None = None) -> bool:
    """Whether `got` is finite, or at least has no more NaN and Inf than `want`."""
    if measures.is_exact(got):
        return True
    allowed = 0 if want is None else np.count_nonzero(~np.isfinite(want))
    return bool(np.count_nonzero(~np.isfinite(got)) <= allowed)


def _parts(name: str, want: Any, got: Any) -> Iterator[tuple[str, Array, Array | None]]:
    """Match up the arrays of an output, which may be a sequence, a map or absent."""
    if isinstance(want, dict):
        found = [got.get(key) for key in want] if isinstance(got, dict) else None
        yield from _parts(name, list(want.values()), found)
    elif isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            yield name, np.zeros(len(want)), None
            return
        for index, items in enumerate(zip(want, got, strict=True)):
            yield from _parts(f"{name}[{index}]", *items)
    elif want is not None:
        yield name, np.asarray(want), None if got is None else np.asarray(got)
