"""Run users' own checks: a function for each output, and a task metric over all samples."""

import copy
import inspect
import math
import numbers
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from precfix.checks.ratios import ErrorRatio, ratio_of
from precfix.errors import InputError, first_line
from precfix.options.sources import Function
from precfix.results import BROKEN, MetricScore
from precfix.samples.script import load_function, name_of, users_code
from precfix.samples.store import ArrayStore

# To get a ratio from a pass-or-fail check, the error is scaled by up to 2**_MOST_DOUBLINGS, and the
# factor at which the answer changes is bisected in _HALVINGS steps.
_MOST_DOUBLINGS, _HALVINGS = 4, 4
# Corrupted outputs can score better by chance, but not this many times in a row.
_CORRUPTIONS = 8


class OutputFunction:
    """A user's check of one output.

    `function(expected, actual)` returns whether the output passes, or else its error.
    """

    def __init__(self, function: Function, tolerance: float) -> None:
        self._name, self._call = name_of(function), load_function(function)
        self._tolerance = tolerance

    def error_ratio(self, want: Any, got: Any) -> ErrorRatio:
        if isinstance(answer := self._ask(want, got), float):
            why = f"has an error of {answer:.3g} according to {self._name}"
            return ratio_of(abs(answer), self._tolerance, why, self._name)
        ratio = _by_margin(lambda by: not self._ask(want, enlarged(want, got, by)), bool(answer))
        return ErrorRatio(ratio, answer, self._name)

    def check_reference(self, output: str, sample: str, want: Any) -> None:
        """Reject a function that fails the reference itself, since no model could pass it."""
        answer = self._ask(want, want)
        if isinstance(answer, float) and not abs(answer) <= self._tolerance:
            answer = f"gets an error of {answer:.3g} from {self._name}"
        if isinstance(answer, str):
            raise InputError(
                f"The FP32 model's own '{output}' {answer} on sample {sample}, when compared with "
                "itself. Make the check return True, or an error of 0, for equal outputs. A "
                "score that is higher for better outputs belongs in --metric."
            )

    def _ask(self, want: Any, got: Any) -> float | str | None:
        """Call the function. Return its error, a failure message, or None if it passes."""
        with users_code(f"The check {self._name}"):
            try:
                answer = self._call(copy.deepcopy(want), copy.deepcopy(got))
            except AssertionError as error:
                return f"fails {self._name} ({first_line(error, 120)})"
        if isinstance(answer := _plain(answer), bool):
            return None if answer else f"fails {self._name}"
        if not isinstance(answer, numbers.Real):
            raise InputError(
                f"The check {self._name} returned {type(answer).__name__}. Make it return True or "
                "False, or an error to compare with --tolerance."
            )
        return float(answer)


def enlarged(want: Any, got: Any, factor: float) -> Any:
    """Return `got` with its error `factor` times as large, but within the range of both."""
    if isinstance(want, Mapping) and isinstance(got, Mapping):
        return {key: enlarged(want.get(key), value, factor) for key, value in got.items()}
    arrays = isinstance(want, np.ndarray) and isinstance(got, np.ndarray)
    if not arrays or want.shape != got.shape or got.dtype.kind != "f" or not got.size:
        return got
    with np.errstate(all="ignore"):
        error = np.nan_to_num(got.astype(np.float64) - want)
        low, high = min(want.min(), got.min()), max(want.max(), got.max())
        return np.asarray(np.clip(want + factor * error, low, high), got.dtype)


def _by_margin(survives: Callable[[float], bool], has_failed: bool = False) -> float:
    """Return the error/tolerance ratio of a pass-or-fail check.

    This is 1 over the largest factor by which the error can be scaled while the check passes.
    """

    def passes(doublings: float) -> bool:
        try:
            return survives(2.0**doublings)
        except InputError:  # the function may reject synthetic outputs
            return False

    safe, unsafe = 0.0, float(_MOST_DOUBLINGS)
    if has_failed:
        safe, unsafe = -unsafe, safe
        if not passes(safe):
            return math.inf
    elif passes(unsafe):
        return float(2.0**-unsafe)
    for _ in range(_HALVINGS):
        middle = (safe + unsafe) / 2
        safe, unsafe = (middle, unsafe) if passes(middle) else (safe, middle)
    return float(2.0**-safe)


class Recording(Mapping[str, Mapping[str, Any]]):
    """Outputs by sample label. They are stored on disk and read again on each lookup."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="precfix-metric-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._store = ArrayStore(Path(folder))
        self._places: dict[str, int] = {}

    def add(self, label: str, outputs: Mapping[str, Any]) -> None:
        self._places[label] = len(self._store)
        self._store.append(outputs)

    def only(self, labels: Iterable[str]) -> "Recording":
        """Return a view of some samples, which is valid as long as this recording exists."""
        view = copy.copy(self)
        view._places = {label: self._places[label] for label in labels}
        return view

    def __getitem__(self, label: str) -> Mapping[str, Any]:
        return self._store.get(self._places[label])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class LabelsBySample(Mapping[str, Any]):
    """Each sample's label, or a list of them if samples are batches. They are read on demand."""

    def __init__(
        self, batches: Mapping[str, Sequence[int]], read: Callable[[int], Any], as_lists: bool
    ) -> None:
        self._batches, self._read, self._as_lists = batches, read, as_lists

    def __getitem__(self, sample: str) -> Any:
        labels = list(map(self._read, self._batches[sample]))
        return labels if self._as_lists else labels[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class TaskMetric:
    """A user's metric.

    `function(expected, actual)` scores `actual`. The FP32 model's score is the baseline. A function
    with a parameter `labels` gets those too.
    """

    def __init__(self, function: Function, drop: float) -> None:
        self._name, self._call, self._drop = name_of(function), load_function(function), drop
        self._baselines: dict[frozenset[str], float] = {}
        self._labels: Mapping[str, Any] | None = None

    def given(self, labels: Mapping[str, Any]) -> "TaskMetric":
        """Return a copy that passes these labels to the function."""
        labelled = copy.copy(self)
        labelled._labels = labels
        return labelled

    def baseline(self, expected: Recording) -> float:
        """Return the score of the FP32 model."""
        if (samples := frozenset(expected)) not in self._baselines:
            self._baselines[samples] = self._score(expected, expected)
        return self._baselines[samples]

    def tells(self, expected: Recording) -> bool:
        """Whether the metric is informative. If FP32 scores 0 or NaN, any model would pass."""
        return bool(expected) and 0 < abs(self.baseline(expected)) < math.inf

    def check_direction(self, expected: Recording) -> None:
        """Reject a metric that is a loss, under which the worst model would score best."""
        rng, baseline = np.random.default_rng(0), self.baseline(expected)
        for _ in range(_CORRUPTIONS):
            corrupted = Recording()
            for label, outputs in expected.items():
                corrupted.add(label, {k: _corrupted(v, rng) for k, v in outputs.items()})
            try:
                if not (score := self._score(expected, corrupted)) > baseline:
                    return
            except InputError:  # the function may reject synthetic outputs
                return
        raise InputError(
            f"The metric {self._name} rises from {baseline:.4g} to {score:.4g} when the outputs "
            "are corrupted, so it is a loss. Make it return a score that is higher for better "
            "outputs, such as 1 - loss."
        )

    def error_ratio(self, expected: Recording, actual: Recording) -> tuple[ErrorRatio, MetricScore]:
        """Return the metric's error/tolerance ratio, and the scores of both models."""
        baseline, score = self.baseline(expected), self._score(expected, actual)
        scores = MetricScore(self._name, baseline, score)
        least = baseline - self._drop * abs(baseline)
        if not score >= least:
            why = f"the metric {self._name} falls from {baseline:.4g} to {score:.4g}"
            # The drop grows roughly with the square of the error. Only a score that is not finite
            # counts as broken.
            excess = (baseline - score) / (baseline - least) if baseline > least else math.inf
            ratio = min(math.sqrt(excess), BROKEN) if math.isfinite(score) else math.inf
            return ErrorRatio(ratio, f"{why} over {len(expected)} samples", self._name), scores

        def survives(factor: float) -> bool:
            worse = Recording()
            for label in actual:
                worse.add(label, enlarged(expected[label], actual[label], factor))
            return self._score(expected, worse) >= least

        return ErrorRatio(_by_margin(survives), None, self._name), scores

    def _score(self, expected: Recording, actual: Recording) -> float:
        wanted = inspect.signature(self._call).parameters.get("labels")
        if wanted and self._labels is None and wanted.default is wanted.empty:
            raise InputError(f"The metric {self._name} takes `labels`. Give them with --labels.")
        more = {"labels": self._labels} if wanted and self._labels is not None else {}
        with users_code(f"The metric {self._name}"):
            score = _plain(self._call(expected, actual, **more))
        if not isinstance(score, numbers.Real):
            raise InputError(
                f"The metric {self._name} returned {type(score).__name__}. "
                "Make it return one number, which is higher for better outputs."
            )
        return float(score)


def _corrupted(values: Any, rng: np.random.Generator) -> Any:
    """Return an output with its values shuffled and, if they are floats, scaled down."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return values
    mixed = rng.permutation(values.reshape(-1)).reshape(values.shape)
    return (
        np.asarray(mixed * rng.uniform(0, 0.5), values.dtype) if values.dtype.kind == "f" else mixed
    )


def _plain(answer: Any) -> Any:
    """Convert an array or tensor with one element to a Python value."""
    single = hasattr(answer, "item") and math.prod(np.shape(answer)) == 1
    return answer.item() if single else answer
