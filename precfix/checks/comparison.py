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
from precfix.checks.measures import Spread, Tied
from precfix.checks.ratios import ErrorRatio, Tally
from precfix.checks.risk import MANY_ROWS, WORST_ROWS, with_risk
from precfix.checks.rows import RowSet
from precfix.checks.rules import DEFAULT, RANDOM, Rule
from precfix.checks.user import OutputFunction, Recording, TaskMetric
from precfix.model.graph.weights import Array
from precfix.results import Accuracy, MetricScore, OutputErrors, SampleError
from precfix.samples.store import DERIVED

_EXACT = ErrorRatio(0.0)


@dataclass(frozen=True)
class TieTolerance:
    """The differences that near-ties or random operators explain, in one output on one sample."""

    tied: Tied | None = None
    table: RowSet | None = None
    spread: Spread | None = None


_NO_TIES = TieTolerance()


@dataclass(frozen=True)
class Expected:
    """One sample's reference outputs, and the differences from them that are not errors."""

    outputs: Mapping[str, Any]
    ties: Mapping[str, TieTolerance] = field(default_factory=dict)


@dataclass(frozen=True)
class Criteria:
    """The rules that each output must pass.

    An output with no entry in `rules` gets the default check, and an ignored output has an empty
    entry. Outputs in `any_length` may have a different number of rows than the reference.
    `fallback` replaces the metric if the reference itself scores 0 or NaN on the samples.
    """

    tolerance: float
    rules: Mapping[str, tuple[Rule, ...]] = field(default_factory=dict)
    functions: Mapping[str, tuple[OutputFunction, ...]] = field(default_factory=dict)
    any_length: frozenset[str] = frozenset()
    boxes: tuple[BoxCheck, ...] = ()
    metric: TaskMetric | None = None
    fallback: "Criteria | None" = None


class _Finding(NamedTuple):
    """An error/tolerance ratio, and the output in which it was measured.

    `label` names the output, or one element of a sequence output. `error` is None if no values were
    compared.
    """

    output: str
    label: str
    error: float | None
    result: ErrorRatio


class Comparison:
    """Collects a candidate's errors sample by sample, and summarizes them as an `Accuracy`."""

    def __init__(
        self, criteria: Criteria, places: Mapping[str, tuple[int, int | None]] | None = None
    ) -> None:
        """Start an empty comparison.

        `places` maps each sample's label to its index and to its group of similar samples, which
        counts as one observation in the acceptance test. By default, every sample is a group of its
        own.
        """
        self._criteria, self._places = criteria, places
        self.worst = 0.0  # the largest error/tolerance ratio so far
        self._by_sample: dict[str, ErrorRatio] = {}  # the worst of each sample
        # The ratios of each sample's worst rows, and the output that contains those rows.
        self._rows: dict[str, tuple[tuple[float, ...], str]] = {}
        self._errors: dict[str, dict[str, float]] = {}  # by output and sample
        self._failed: dict[str, set[str]] = {}
        self._worst_row: float | None = None
        self._failure: tuple[float, str, str] | None = None
        self._pools: dict[tuple[str, float], Pooled] = {}
        self._tallies: dict[tuple[str, str], Tally] = {}  # by output and what they count
        self._recorded = (Recording(), Recording()) if criteria.metric else None
        self._fallback = Comparison(criteria.fallback, places) if criteria.fallback else None

    def add(self, sample: str, expected: Expected, actual: Mapping[str, Any]) -> None:
        """Compare one sample's outputs. The same sample may be added again for a repeated run."""
        is_new = sample not in self._by_sample
        pools = self._pools if is_new else {}
        with np.errstate(all="ignore"):
            findings = list(self._findings(expected, actual, pools))
        derived = sample.startswith(DERIVED)
        if derived and not findings:
            findings = list(_new_non_finite(expected, actual))
        named = (
            _with_output_name(each.result._replace(rows=None), each.label) for each in findings
        )
        self._by_sample[sample] = _worst(self._by_sample.get(sample, _EXACT), *named)
        self.worst = max(self.worst, self._by_sample[sample].ratio)
        for name, label, error, result in findings:
            failed, errors = self._failed.setdefault(name, set()), self._errors.setdefault(name, {})
            if error is not None:
                errors[sample] = max(errors.get(sample, 0.0), error)
            if (
                result.rows is not None
                and len(result.rows) >= MANY_ROWS
                and math.isfinite(result.ratio)
            ):
                worst = np.sort(np.partition(result.rows, -WORST_ROWS)[-WORST_ROWS:])[::-1]
                found = tuple(worst.tolist()), label
                self._rows[sample] = max(self._rows.get(sample, found), found)
            for tally in result.tallies if is_new else ():
                before = self._tallies.get(key := (label, tally.what))
                self._tallies[key] = before.joined(tally) if before else tally
            if result.why:
                failed.add(sample)
                if self._failure is None or result.ratio > self._failure[0]:
                    why = f"output '{label}' {result.why} on sample {sample}"
                    self._failure = result.ratio, why, sample
        if self._recorded and not derived:  # derived samples have no ground truth
            self._recorded[0].add(sample, expected.outputs)
            self._recorded[1].add(sample, actual)
        if self._fallback:
            self._fallback.add(sample, expected, actual)

    def result(self) -> Accuracy:
        """Summarize the samples so far, including the predicted error on new inputs."""
        _, failure, sample = self._failure or (0.0, None, None)
        shared, scores = self._over_all_samples()
        results = [_worst(result, shared) for result in self._by_sample.values()]
        outputs = {name: self._output_errors(name) for name in self._errors}
        by_output = {name: each.worst for name, each in outputs.items() if each.worst is not None}
        measured = Accuracy(
            error=max(by_output.values(), default=None),
            worst_row_error=self._worst_row,
            samples=len(results),
            failure=failure or shared.why,
            by_output=by_output,
            failed_sample=sample,
            ratio=_worst(*results).ratio,
            typical=statistics.median([result.ratio for result in results] or [0.0]),
            hardest_sample=max(
                self._by_sample, key=lambda k: self._by_sample[k].ratio, default=None
            ),
            rule=_worst(*results).rule or None,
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
        for number, (label, result) in enumerate(self._by_sample.items()):
            index, unit = self._places[label] if self._places else (number, number)
            rows, output = self._rows.get(label, ((), None))
            yield SampleError(index, unit, result.ratio, result.noise, rows, output)

    def _output_errors(self, name: str) -> OutputErrors:
        errors = self._errors[name].values()
        median = statistics.median(errors) if errors else None
        return OutputErrors(len(self._failed[name]), median, max(errors, default=None))

    def _over_all_samples(self) -> tuple[ErrorRatio, MetricScore | None]:
        """Apply the rules that evaluate all samples together, including the user's metric."""
        worst = _EXACT
        pooled = [
            (label, _worst(*p.error_ratios(limit))) for (label, limit), p in self._pools.items()
        ]
        tallied = [(label, tally.error_ratio()) for (label, _), tally in self._tallies.items()]
        for label, found in pooled + [each for each in tallied if each[1].ratio]:
            result = _with_output_name(found, label)
            why = result.why and f"output '{label}' {result.why} over all samples"
            worst = _worst(worst, result._replace(why=why))
        metric, recorded = self._criteria.metric, self._recorded
        # The user's metric is not called on outputs that have NaN, Inf or a wrong shape.
        if metric and recorded and self.worst < math.inf and metric.tells(recorded[0]):
            result, scores = metric.error_ratio(*recorded)
            return _worst(worst, result), scores
        return worst, None

    def _rules(self, name: str) -> tuple[Rule, ...]:
        return self._criteria.rules.get(name, (DEFAULT,))

    def _findings(
        self, expected: Expected, actual: Mapping[str, Any], pools: dict[tuple[str, float], Pooled]
    ) -> Iterator[_Finding]:
        judged = [name for name in expected.outputs if self._rules(name)]
        paired, faults = _match_rows(judged, expected, actual)
        failed = set()
        for name in judged:
            slack, got = expected.ties.get(name, _NO_TIES), actual.get(name)
            parts = list(_parts(name, expected.outputs[name], got))
            if name in paired:
                parts, slack = [(name, *paired[name])], _NO_TIES
            for label, want, part in parts:
                error, result = self._compare(name, label, want, part, slack, pools)
                if result.why and name in faults:
                    error, result = min(error or 1.0, 1.0), result._replace(why=faults[name])
                failed |= {name} if result.why else set()
                yield _Finding(name, label, error, result)
            for function in () if name in failed else self._criteria.functions.get(name, ()):
                yield _Finding(name, name, None, function.error_ratio(expected.outputs[name], got))
        for boxes in (b for b in self._criteria.boxes if not failed & b.detector.outputs):
            table = expected.ties.get(name := boxes.detector.main, _NO_TIES).table
            spared = table.missing + table.extra if table else 0
            yield _Finding(name, name, None, boxes.error_ratio(expected.outputs, actual, spared))

    def _compare(
        self,
        name: str,
        label: str,
        want: Array,
        got: Array | None,
        slack: TieTolerance,
        pools: dict[tuple[str, float], Pooled],
    ) -> tuple[float | None, ErrorRatio]:
        rules, tolerance = self._rules(name), self._criteria.tolerance
        if got is None:
            return _broken(f"is missing (the reference has shape {list(want.shape)})")
        if got.shape != want.shape:
            if name in self._criteria.any_length and got.ndim == want.ndim:
                return (None, _EXACT) if _is_finite(got, want) else _broken("contains NaN or Inf")
            return _broken(f"has shape {list(got.shape)} instead of {list(want.shape)}")
        if not want.size:
            return None, _EXACT
        if why := measures.non_finite(want, got):
            return _broken(why)
        if rules == (RANDOM,):
            spread = slack.spread
            why = spread.exceeded(*measures.as_numbers(want, got), tolerance) if spread else None
            return None, ErrorRatio(math.inf, why, "run-to-run spread") if why else _EXACT
        errors, results, distance = [], [], None
        for rule in rules:
            if rule.counts(want):
                share, result = rule.on_labels(want, got, slack.tied)
                errors.append(share)
            else:
                distance = distance or Distance(*measures.as_numbers(want, got))
                pool = pools.setdefault((label, rule.limit or tolerance), Pooled())
                result = rule.on_numbers(want, got, distance, tolerance, pool)
                errors.append(distance.error)
                self._worst_row = max(self._worst_row or 0.0, distance.worst_row)
            results.append(result)
        tallies = tuple(tally for result in results for tally in result.tallies)
        return max(errors), _worst(*results)._replace(tallies=tallies)


def _worst(*results: ErrorRatio) -> ErrorRatio:
    """Return the largest ratio. Among equal ones, prefer one that names its rule."""
    return max(results, key=lambda result: (result.ratio, bool(result.rule)), default=_EXACT)


def _with_output_name(result: ErrorRatio, output: str) -> ErrorRatio:
    return result._replace(rule=f"{result.rule} of '{output}'") if result.rule else result


def _broken(why: str) -> tuple[float, ErrorRatio]:
    return math.inf, ErrorRatio(math.inf, why, "shape and NaN/Inf check")


def _match_rows(
    names: list[str], expected: Expected, actual: Mapping[str, Any]
) -> tuple[dict[str, tuple[Array, Array]], dict[str, str]]:
    """Pair the rows of outputs that are compared as sets, such as the results of NMS.

    Return the paired rows by output, and the failure message of each output whose rows do not
    match. Such an output is then compared in its original order.
    """
    paired, faults = {}, {}
    tables = (expected.ties.get(name, _NO_TIES).table for name in names)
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
    """Yield the outputs with new NaN or Inf, for a sample that no rule or metric checks."""
    for name, reference in expected.outputs.items():
        for label, want, got in _parts(name, reference, actual.get(name)):
            if got is not None and not _is_finite(got, want):
                yield _Finding(name, label, *_broken("contains NaN or Inf"))


def _is_finite(got: Array, want: Array | None = None) -> bool:
    """Whether `got` is finite, or at least has no more NaN and Inf than `want`."""
    if measures.is_exact(got):
        return True
    allowed = 0 if want is None else np.count_nonzero(~np.isfinite(want))
    return bool(np.count_nonzero(~np.isfinite(got)) <= allowed)


def _parts(name: str, want: Any, got: Any) -> Iterator[tuple[str, Array, Array | None]]:
    """Yield the pairs of arrays in an output, which may be a sequence, a map or absent."""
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
