"""Score candidates on labelled images, and compare that with the FP32 model's score on them."""

import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from precfix import __version__
from precfix.checks.labels.dataset import Dataset
from precfix.checks.labels.drop import paired_drop
from precfix.checks.labels.scoring import Record, Scorer
from precfix.checks.measures import is_exact
from precfix.checks.user import LabelsBySample, Recording, TaskMetric
from precfix.errors import InputError
from precfix.progress import Progress, Step
from precfix.results import Accuracy, LabelScore, MetricScore
from precfix.samples.on_demand import PictureSet
from precfix.storage.cache import Cache, digest

Outputs = Mapping[str, Any]
# Runs a model on some samples of a set, and yields their outputs in order.
Run = Callable[[PictureSet, Sequence[int]], Iterable[Outputs]]
# Scoring can stop early after FIRST_LOOK images, after twice as many, and so on. It stops if the
# drop in score exceeds the budget by this many standard deviations.
FIRST_LOOK, _DEVIATIONS_TO_STOP = 64, 2.5


@dataclass
class _Results:
    """One model's results so far: the records by sample, and the outputs for --metric."""

    records: dict[int, list[Record]] = field(default_factory=dict)
    non_finite: dict[int, set[str]] = field(default_factory=dict)
    outputs: Recording = field(default_factory=Recording)
    is_checked: bool = False  # whether the metric was verified to fall for worse outputs


@dataclass(frozen=True)
class _Outcome:
    """The result of scoring. `ratio` is the worst loss, expressed as an error/tolerance ratio."""

    ratio: float
    failure: str | None = None
    score: LabelScore | None = None
    metric: MetricScore | None = None


@dataclass(eq=False)
class Scoring:
    """Checks that a candidate's score drops by at most `budget`, and that it passes `metric`.

    `reference` runs the FP32 model, on demand and at most once per image. `key` identifies that
    model, the images with their labels, and the preprocessing.
    """

    dataset: Dataset
    pictures: PictureSet
    scorer: Scorer | None
    metric: TaskMetric | None
    budget: float
    reference: Run
    cache: Cache
    key: str
    _fp32: _Results = field(default_factory=_Results)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def samples_for(self, pictures: float) -> int:
        """Return the number of samples (batches) for this many images, limited to the data set."""
        wanted = min(pictures / len(self.pictures.batches[0]), len(self.pictures))
        return math.ceil(wanted)

    def fp32_score(self, pictures: int, progress: Progress) -> tuple[float, int]:
        """Score the FP32 model on about this many images. Return the score and the exact count."""
        assert self.scorer
        self._complete_reference(count := self.samples_for(pictures), progress)
        records = [record for index in range(count) for record in self._fp32.records[index]]
        return self.scorer.score(records), len(records)

    def judged(
        self,
        accuracy: Accuracy,
        run: Run,
        identity: str | None,
        progress: Progress,
        *,
        fitted_to: Collection[str] = (),
        most_pictures: float = math.inf,
        to_the_end: bool = True,
    ) -> Accuracy:
        """Score a candidate, and merge the result into its `accuracy` on the samples.

        The images in `fitted_to` were used to fit the candidate, so they do not count. The score is
        cached if the candidate has an `identity`.
        """
        if not (count := self.samples_for(most_pictures)):
            return accuracy
        key = digest("score", __version__, self.key, identity, self.budget, count, fitted_to)
        record = self.cache.get(key) if identity else None
        if record and (record["whole"] or not to_the_end):
            outcome = _restored(record["outcome"])
        else:
            outcome, whole = self._scored(run, count, fitted_to, to_the_end, progress)
            if identity:
                self.cache.put(key, {"outcome": asdict(outcome), "whole": whole})
        decides = outcome.ratio >= accuracy.ratio
        return replace(
            accuracy,
            failure=accuracy.failure or outcome.failure,
            ratio=max(accuracy.ratio, outcome.ratio),
            rule=None if decides else accuracy.rule,
            score=outcome.score,
            metric=outcome.metric,
        )

    def _scored(
        self, run: Run, count: int, fitted_to: Collection[str], to_the_end: bool, progress: Progress
    ) -> tuple[_Outcome, bool]:
        """Return the outcome, and whether it is final (False if scoring stopped early)."""
        found, checkpoint = _Results(), self.samples_for(FIRST_LOOK)
        self._complete_reference(count, progress)
        for index in self._fill(found, run, range(count), "Scoring", progress):
            if broken := found.non_finite[index] - self._fp32.non_finite[index]:
                why = f"output '{min(broken)}' has NaN or Inf on {self.pictures.labels[index]}"
                return _Outcome(math.inf, why), True
            if index + 1 == checkpoint < count and not to_the_end:
                checkpoint *= 2
                outcome = self._by_labels(self._unfitted(index + 1, fitted_to), found)
                if (
                    s := outcome.score
                ) and s.drop - _DEVIATIONS_TO_STOP * s.deviation > self.budget:
                    return outcome, False
        indices = self._unfitted(count, fitted_to)
        labelled, own = self._by_labels(indices, found), self._by_metric(indices, found)
        ratio, failure = max(labelled.ratio, own.ratio), labelled.failure or own.failure
        return _Outcome(ratio, failure, labelled.score, own.metric), True

    def _unfitted(self, count: int, fitted_to: Collection[str]) -> list[int]:
        return [index for index in range(count) if self.pictures.mark(index) not in fitted_to]

    def _by_labels(self, indices: Sequence[int], found: _Results) -> _Outcome:
        if not self.scorer or not indices:
            return _Outcome(0.0)
        ours, theirs = ([r for i in indices for r in s.records[i]] for s in (self._fp32, found))
        drop = paired_drop(self.scorer, ours, theirs)
        score = LabelScore(self.scorer.name, self.budget, len(ours), **vars(drop))
        why = (
            f"{score.name} falls by {score.drop:.1f} points, from {score.reference:.1f} to "
            f"{score.score:.1f} on {score.pictures} images, and --max-drop is {self.budget:g}"
        )
        # The loss grows roughly with the square of the error.
        ratio = math.sqrt(max(score.drop, 0) / self.budget)
        return _Outcome(ratio, why if score.drop > self.budget + 1e-9 else None, score)

    def _by_metric(self, indices: Sequence[int], found: _Results) -> _Outcome:
        if not self.metric or not indices:
            return _Outcome(0.0)
        batches = {self.pictures.labels[i]: self.pictures.batches[i] for i in indices}
        labels = LabelsBySample(batches, self.dataset.label, len(self.pictures.batches[0]) > 1)
        expected, actual = (side.outputs.only(batches) for side in (self._fp32, found))
        metric = self.metric.given(labels)
        if not self._fp32.is_checked:
            self._fp32.is_checked = True
            metric.check_direction(expected)
        if not metric.tells(expected):
            raise InputError(
                "The --metric gives the FP32 model a score of 0 or NaN, so any plan would pass. "
                "Check the function, and check that the --image options match the model's training."
            )
        result, scores = metric.error_ratio(expected, actual)
        return _Outcome(result.ratio, result.why, metric=scores)

    def _complete_reference(self, count: int, progress: Progress) -> None:
        with self._lock:  # several engines may be scored in parallel
            missing = range(len(self._fp32.records), count)
            for _ in self._fill(self._fp32, self.reference, missing, "Scoring FP32", progress):
                pass

    def _fill(
        self, found: _Results, run: Run, indices: range, task: str, progress: Progress
    ) -> Iterator[int]:
        """Run these samples, and yield each index once its results are stored in `found`."""
        pictures, done = self.pictures, 0
        total = sum(len(pictures.batches[index]) for index in indices)
        for index, outputs in zip(indices, run(pictures, indices) if indices else (), strict=True):
            batch, placements = pictures.batches[index], pictures.placements[index]
            records = self.scorer.records(batch, outputs, placements) if self.scorer else []
            found.records[index], found.non_finite[index] = records, set(_non_finite(outputs))
            if self.metric:
                found.outputs.add(pictures.labels[index], outputs)
            done += len(batch)
            progress(Step(f"{task} on {total} labelled images", done, total))
            yield index


def _non_finite(outputs: Outputs) -> Iterator[str]:
    for name, values in outputs.items():
        if isinstance(values, np.ndarray) and not (is_exact(values) or np.isfinite(values).all()):
            yield name


def _restored(record: dict[str, Any]) -> _Outcome:
    score, metric = record["score"], record["metric"]
    if score:
        score = LabelScore(**score | {"classes": tuple(map(tuple, score["classes"]))})
    return _Outcome(record["ratio"], record["failure"], score, metric and MetricScore(**metric))
