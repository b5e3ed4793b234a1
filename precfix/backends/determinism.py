"""Catch an engine that gives different answers to the same input."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from precfix.targets.formats import DLA_TARGETS

# Runs of one engine may differ by this share of the tolerance.
_ALLOWED = 0.1
_ON_DLA, _ON_GPU = (3, 48), (2, 16)


def repeats_for(samples: int, target: str) -> int:
    """Choose how often an engine runs each sample.

    On DLA, enough runs in all to meet a fault that shows in one of ten with 99% certainty. The
    races seen between GPU kernels spoil most replays of a CUDA graph, so there fewer do.
    """
    repeats, runs = _ON_DLA if target in DLA_TARGETS else _ON_GPU
    return max(repeats, -(-runs // samples))


class DeterminismCheck:
    """Watches outputs that come in groups of `repeats`, each group from one sample."""

    def __init__(self, repeats: int, tolerance: float) -> None:
        self._repeats, self._limit = repeats, _ALLOWED * tolerance
        self.failure: str | None = None

    def watch(self, runs: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        first: Mapping[str, Any] = {}
        for index, outputs in enumerate(runs):
            if index % self._repeats == 0:
                first = outputs
            for name, values in outputs.items() if outputs is not first else ():
                if not self.failure and (change := _change(first[name], values)) > self._limit:
                    self.failure = (
                        f"output '{name}' changes by {change:.2g} between runs on one input"
                    )
            yield outputs


def _change(first: Any, later: Any) -> float:
    before, after = np.asarray(first, np.float64), np.asarray(later, np.float64)
    if before.shape != after.shape or not np.array_equal(np.isfinite(before), np.isfinite(after)):
        return np.inf
    finite = np.isfinite(before)
    return float(
        np.linalg.norm(after[finite] - before[finite]) / (np.linalg.norm(before[finite]) or 1)
    )
