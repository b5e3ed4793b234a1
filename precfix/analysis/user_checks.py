"""Run users' own checks: a function for each output, and a task metric over all samples."""

import copy
import math
import numbers
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from precfix.errors import InputError, first_line
from precfix.options.sources import Function
from precfix.samples.script import load_function, name_of, users_code
from precfix.samples.store import Shelf


class OutputFunction:
    """`function(expected, actual)` returns whether the output passes, or else its error."""

    def __init__(self, function: Function, tolerance: float) -> None:
        self._name, self._call = name_of(function), load_function(function)
        self._tolerance = tolerance

    def fault(self, want: Any, got: Any) -> str | None:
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
                "False, or an error to hold against --tolerance."
            )
        if abs(found := float(answer)) <= self._tolerance:
            return None
        return f"has an error of {found:.3g} by {self._name}"


class Recording(Mapping[str, Mapping[str, Any]]):
    """Outputs by the sample's label. They wait on disk, and each look-up reads them anew."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="precfix-metric-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._shelf = Shelf(Path(folder))
        self._places: dict[str, int] = {}

    def add(self, label: str, outputs: Mapping[str, Any]) -> None:
        self._places[label] = len(self._shelf)
        self._shelf.append(outputs)

    def __getitem__(self, label: str) -> Mapping[str, Any]:
        return self._shelf.get(self._places[label])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class TaskMetric:
    """`function(expected, actual)` scores `actual`. The FP32 model's score is the baseline."""

    def __init__(self, function: Function, drop: float) -> None:
        self._name, self._call, self._drop = name_of(function), load_function(function), drop
        self._baselines: dict[frozenset[str], float] = {}

    def baseline(self, expected: Recording) -> float:
        if (samples := frozenset(expected)) not in self._baselines:
            self._baselines[samples] = self._score(expected, expected)
        return self._baselines[samples]

    def tells(self, expected: Recording) -> bool:
        """Where even FP32 scores nothing, any model would pass."""
        return bool(expected) and 0 < abs(self.baseline(expected)) < math.inf

    def fault(self, expected: Recording, actual: Recording) -> str | None:
        baseline, score = self.baseline(expected), self._score(expected, actual)
        if score >= baseline - self._drop * abs(baseline):
            return None
        return (
            f"the metric {self._name} falls from {baseline:.4g} to {score:.4g} "
            f"over {len(expected)} samples"
        )

    def _score(self, expected: Recording, actual: Recording) -> float:
        with users_code(f"The metric {self._name}"):
            score = _plain(self._call(expected, actual))
        if not isinstance(score, numbers.Real):
            raise InputError(
                f"The metric {self._name} returned {type(score).__name__}. "
                "Make it return one number, which is higher for better outputs."
            )
        return float(score)


def _plain(answer: Any) -> Any:
    """A Python value for an array or tensor of one element."""
    single = hasattr(answer, "item") and math.prod(np.shape(answer)) == 1
    return answer.item() if single else answer
