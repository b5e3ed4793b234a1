"""Detect an engine that gives different outputs for the same input.

TensorRT-RTX 1.4 can build such engines on Hopper GPUs. Where the FP32 results of two small Convs
are added, as in a ResNet shortcut, the kernels can race. So can split MatMuls, and a ConvTranspose
that is fused with a shortcut's Add. Some runs are unaffected, and CUDA_LAUNCH_BLOCKING=1 hides the
race. Each sample is therefore run several times, and an engine whose outputs change fails the
check.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from precfix.targets.formats import DLA_TARGETS

# Repeated runs of one engine may differ by this fraction of the tolerance.
_ALLOWED = 0.1
# The minimum number of runs per sample, and in total.
_ON_DLA, _ON_GPU = (3, 48), (2, 16)


def repeats_for(samples: int, target: str) -> int:
    """Return how many times an engine must run each sample.

    On DLA, the total is enough to detect with 99% certainty a fault that affects one run in ten.
    The races seen between GPU kernels affect most replays of a CUDA graph, so the GPU needs fewer
    runs.
    """
    repeats, runs = _ON_DLA if target in DLA_TARGETS else _ON_GPU
    return max(repeats, -(-runs // samples))


class DeterminismCheck:
    """Compares outputs that arrive in groups of `repeats`, with one group per sample."""

    def __init__(self, repeats: int, tolerance: float) -> None:
        self._repeats, self._limit = repeats, _ALLOWED * tolerance
        self.failure: str | None = None

    def watch(self, runs: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        """Yield the outputs unchanged, and set `failure` if the runs of a sample differ."""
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
