"""The accuracy check: compare a candidate's outputs with the reference, a sample at a time."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from precfix.checks import measures
from precfix.checks.boxes import BoxCheck
from precfix.checks.default import Distance, Pooled
from precfix.checks.grades import Grade, Tally
from precfix.checks.measures import Spread, Tied
from precfix.checks.risk import MANY_ROWS, WORST_ROWS, with_risk
from precfix.checks.rows import RowSet
from precfix.checks.rules import DEFAULT, RANDOM, Rule
from precfix.checks.user import OutputFunction, Recording, TaskMetric
from precfix.model.graph.weights import Array
from precfix.results import Accuracy, MetricScore, OutputErrors, SampleError
from precfix.samples.store import DERIVED

_EXACT = Grade(0.0)


@dataclass(frozen=True)
class TieTolerance:
    """What may rightly change in one output on one sample."""

    tied: Tied | None = None
    table: RowSet | None = None
    spread: Spread | None = None


_FIRM = TieTolerance()


@dataclass(frozen=True)
class Expected:
    """One sample's reference outputs, and what rounding or chance may rightly change in them."""

    outputs: Mapping[str, Any]
    ties: Mapping[str, TieTolerance] = field(default_factory=dict)


@dataclass(frozen=True)
class Criteria:
    """The rules for each output.

    An output with no entry in `rules` gets the default check, and an ignored one has none. Outputs
    in `any_length` may have another number of rows than the reference. `fallback` judges in the
    metric's place, on samples about which the metric tells nothing.
    """

    tolerance: float
    rules: Mapping[str, tuple[Rule, ...]] = field(default_factory=dict)
    functions: Mapping[str, tuple[OutputFunction, ...]] = field(default_factory=dict)
    any_length: frozenset[str] = frozenset()
    boxes: tuple[BoxCheck, ...] = ()
    metric: TaskMetric | None = None
    fallback: "Criteria | None" = None


class _Finding(NamedTuple):
    """One grade, and where it was found.

    `label` names an output, or a part of it. `error` is None where no values were compared.
    """

    output: str
    label: str
    error: float | None
    grade: Grade


class Comparison:
    def __init__(
        self, criteria: Criteria, places: Mapping[str, tuple[int, int | None]] | None = None
    ) -> None:
        """Start an empty comparison.

        `places` has each sample's index and unit of evidence, by its label. By default each counts.
        """
        self._criteria, self._places = criteria, places
        self.worst = 0.0  # the largest ratio of an error to its limit so far
        self._grades: dict[str, Grade] = {}  # each sample's worst
        self._rows: dict[str, tuple[tuple[float, ...], str]] = {}  # each sample's worst, by output
        self._errors: dict[str, dict[str, float]] = {}  # by output and sample
        self._failed: dict[str, set[str]] = {}
        self._worst_row: float | None = None
        self._failure: tuple[float, str, str] | None = None
        self._pools: dict[tuple[str, float], Pooled] = {}
        self._tallies: dict[tuple[str, str], Tally] = {}  # by output and what they count
        self._recorded = (Recording(), Recording()) if criteria.metric else None
        self._fallback = Comparison(criteria.fallback, places) if criteria.fallback else None

    def add(self, sample: str, expected: Expected, actual: Mapping[str, Any]) -> None:
        """Compare one sample's outputs. A sample may come again, from another run of an engine."""
        is_new = sample not in self._grades
        pools = self._pools if is_new else {}
        with np.errstate(all="ignore"):
            findings = list(self._findings(expected, actual, pools))
        derived = sample.startswith(DERIVED)
        if derived and not findings:
            findings = list(_new_non_finite(expected, actual))
        named = (_naming(each.grade._replace(rows=None), each.label) for each in findings)
        self._grades[sample] = _worst(self._grades.get(sample, _EXACT), *named)
        self.worst = max(self.worst, self._grades[sample].ratio)
        for name, label, error, grade in findings:
            failed, errors = self._failed.setdefault(name, set()), self._errors.setdefault(name, {})
            if error is not None:
                errors[sample] = max(errors.get(sample, 0.0), error)
            if (
                grade.rows is not None
                and len(grade.rows) >= MANY_ROWS
                and math.isfinite(grade.ratio)
            ):
                worst = np.sort(np.partition(grade.rows, -WORST_ROWS)[-WORST_ROWS:])[::-1]
                found = tuple(worst.tolist()), label
                self._rows[sample] = max(self._rows.get(sample, found), found)
            for tally in grade.tallies if is_new else ():
                before = self._tallies.get(key := (label, tally.what))
                self._tallies[key] = before.joined(tally) if before else tally
            if grade.why:
                failed.add(sample)
                if self._failure is None or grade.ratio > self._failure[0]:
                    why = f"output '{label}' {grade.why} on sample {sample}"
                    self._failure = grade.ratio, why, sample
        if self._recorded and not derived:  # the user has no ground truth for those
            self._recorded[0].add(sample, expected.outputs)
            self._recorded[1].add(sample, actual)
        if self._fallback:
            self._fallback.add(sample, expected, actual)

    def result(self) -> Accuracy:
        _, failure, sample = self._failure or (0.0, None, None)
        shared, scores = self._over_all_samples()
        grades = [_worst(grade, shared) for grade in self._grades.values()]
        outputs = {name: self._output_errors(name) for name in self._errors}
        by_output = {name: each.worst for name, each in outputs.items() if each.worst is not None}
        measured = Accuracy(
            error=max(by_output.values(), default=None),
            worst_row_error=self._worst_row,
            samples=len(grades),
            failure=failure or shared.why,
            by_output=by_output,
            failed_sample=sample,
            ratio=_worst(*grades).ratio,
            typical=statistics.median([grade.ratio for grade in grades] or [0.0]),
            hardest_sample=max(self._grades, key=lambda k: self._grades[k].ratio, default=None),
            rule=_worst(*grades).rule or None,
            outputs=outputs,
            metric=scores,
        )
        accuracy = with_risk(measured, list(self._sample_errors()), shared.ratio)
        if self._fallback and not scores and not failure:
            instead = self._fallback.result()
            if instead.bound > accuracy.bound or not instead.passed:
                return instead
        return accuracy

    def _sample_errors(self) -> Iterator[SampleError]:
        for number, (label, grade) in enumerate(self._grades.items()):
            index, unit = self._places[label] if self._places else (number, number)
            rows, output = self._rows.get(label, ((), None))
            yield SampleError(index, unit, grade.ratio, grade.noise, rows, output)

    def _output_errors(self, name: str) -> OutputErrors:
        errors = self._errors[name].values()
        median = statistics.median(errors) if errors else None
        return OutputErrors(len(self._failed[name]), median, max(errors, default=None))

    def _over_all_samples(self) -> tuple[Grade, MetricScore | None]:
        worst = _EXACT
        pooled = [(label, _worst(*p.grades(limit))) for (label, limit), p in self._pools.items()]
        tallied = [(label, tally.grade()) for (label, _), tally in self._tallies.items()]
        for label, found in pooled + [each for each in tallied if each[1].ratio]:
            grade = _naming(found, label)
            why = grade.why and f"output '{label}' {grade.why} over all samples"
            worst = _worst(worst, grade._replace(why=why))
        metric, recorded = self._criteria.metric, self._recorded
        # A metric need not take outputs that are broken.
        if metric and recorded and self.worst < math.inf and metric.tells(recorded[0]):
            grade, scores = metric.grade(*recorded)
            return _worst(worst, grade), scores
        return worst, None

    def _rules(self, name: str) -> tuple[Rule, ...]:
        return self._criteria.rules.get(name, (DEFAULT,))

    def _findings(
        self, expected: Expected, actual: Mapping[str, Any], pools: dict[tuple[str, float], Pooled]
    ) -> Iterator[_Finding]:
        judged = [name for name in expected.outputs if self._rules(name)]
        paired, faults = _match_rows(judged, expected, actual)
        unsound = set()
        for name in judged:
            slack, got = expected.ties.get(name, _FIRM), actual.get(name)
            parts = list(_parts(name, expected.outputs[name], got))
            if name in paired:
                parts, slack = [(name, *paired[name])], _FIRM
            for label, want, part in parts:
                error, grade = self._compare(name, label, want, part, slack, pools)
                if grade.why and name in faults:
                    error, grade = min(error or 1.0, 1.0), grade._replace(why=faults[name])
                unsound |= {name} if grade.why else set()
                yield _Finding(name, label, error, grade)
            for function in () if name in unsound else self._criteria.functions.get(name, ()):
                yield _Finding(name, name, None, function.grade(expected.outputs[name], got))
        for boxes in (b for b in self._criteria.boxes if not unsound & b.detector.outputs):
            table = expected.ties.get(name := boxes.detector.main, _FIRM).table
            spared = table.missing + table.extra if table else 0
            yield _Finding(name, name, None, boxes.grade(expected.outputs, actual, spared))

    def _compare(
        self,
        name: str,
        label: str,
        want: Array,
        got: Array | None,
        slack: TieTolerance,
        pools: dict[tuple[str, float], Pooled],
    ) -> tuple[float | None, Grade]:
        rules, tolerance = self._rules(name), self._criteria.tolerance
        if got is None:
            return _broken(f"is missing where the reference has shape {list(want.shape)}")
        if got.shape != want.shape:
            if name in self._criteria.any_length and got.ndim == want.ndim:
                return (None, _EXACT) if _is_finite(got, want) else _broken("holds NaN or Inf")
            shapes = f"{list(got.shape)} where the reference has shape {list(want.shape)}"
            return _broken(f"has shape {shapes}")
        if not want.size:
            return None, _EXACT
        if why := measures.non_finite(want, got):
            return _broken(why)
        if rules == (RANDOM,):
            spread = slack.spread
            why = spread.exceeded(*measures.as_numbers(want, got), tolerance) if spread else None
            return None, Grade(math.inf, why, "spread") if why else _EXACT
        errors, grades, distance = [], [], None
        for rule in rules:
            if rule.counts(want):
                share, grade = rule.on_labels(want, got, slack.tied)
                errors.append(share)
            else:
                distance = distance or Distance(*measures.as_numbers(want, got))
                pool = pools.setdefault((label, rule.limit or tolerance), Pooled())
                grade = rule.on_numbers(want, got, distance, tolerance, pool)
                errors.append(distance.error)
                self._worst_row = max(self._worst_row or 0.0, distance.worst_row)
            grades.append(grade)
        tallies = tuple(tally for grade in grades for tally in grade.tallies)
        return max(errors), _worst(*grades)._replace(tallies=tallies)


def _worst(*grades: Grade) -> Grade:
    """Pick the worst finding. Among equals, one that names its rule."""
    return max(grades, key=lambda grade: (grade.ratio, bool(grade.rule)), default=_EXACT)


def _naming(grade: Grade, output: str) -> Grade:
    return grade._replace(rule=f"{grade.rule} of '{output}'") if grade.rule else grade


def _broken(why: str) -> tuple[float, Grade]:
    return math.inf, Grade(math.inf, why, "shape and finiteness")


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
                yield _Finding(name, label, *_broken("holds NaN or Inf"))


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
