"""Measurements of one candidate: its accuracy on the samples, and its latency."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# An error of more than this many times the limit comes from a fault, and not from rounding.
BROKEN = 10.0
# A difference in latency below either of these counts as noise, however steady the timings are.
_NOISE_SHARE, _NOISE_MS = 0.01, 0.002


@dataclass(frozen=True)
class OutputErrors:
    """The number of samples on which one output fails, and its errors if they were measured."""

    failed: int
    median: float | None
    worst: float | None


@dataclass(frozen=True)
class MetricScore:
    """The scores that the user's metric gives the FP32 model (`reference`) and the candidate."""

    name: str
    reference: float
    score: float


@dataclass(frozen=True)
class LabelScore:
    """The `score` of a candidate on labelled images, and that of FP32 (`reference`), in points.

    `pictures` is the number of images. The drop lies between `low` and `high` with 95% confidence,
    and has the standard `deviation`. `budget` is the largest drop that passes. `classes` lists the
    classes that lose the most, each with the points that it loses.
    """

    name: str
    budget: float
    pictures: int
    reference: float
    score: float
    low: float
    high: float
    deviation: float
    classes: tuple[tuple[str, float], ...] = ()

    @property
    def drop(self) -> float:
        return self.reference - self.score


@dataclass(frozen=True)
class SampleError:
    """One sample's worst error/tolerance ratio, which the acceptance test reads.

    Samples with the same `unit` count as one independent sample, and those with None do not count.
    `noise` is the amount by which chance alone moves the ratio's logarithm. `rows` lists the ratios
    that the worst rows of the `output` would have by themselves, the largest first.
    """

    index: int
    unit: int | None
    ratio: float
    noise: float = 0.0
    rows: tuple[float, ...] = ()
    output: str | None = None


@dataclass(frozen=True)
class Accuracy:
    """A candidate's accuracy on the samples.

    `error` is the worst relative L2 error, or share of unequal integers, over all outputs. It is
    infinite if an output contains a new NaN or Inf, and None if no values were compared. A check
    that is not reported stops as soon as its outcome is certain, so `samples` may be small.

    `ratio` is the worst error/tolerance ratio, under the `rule` that comes closest to failing.
    `bound` is the predicted 99th percentile of that ratio on new inputs. Both pass up to 1.
    """

    error: float | None
    worst_row_error: float | None
    samples: int
    failure: str | None = None
    by_output: Mapping[str, float] = field(default_factory=dict)
    failed_sample: str | None = None
    unstable: bool = False  # repeated runs on one input disagreed
    ratio: float = math.inf
    bound: float = math.inf
    failure_rate: float = 1.0  # the share of new inputs that is expected to fail
    typical: float = math.inf  # the median of the samples' ratios
    hardest_sample: str | None = None
    rule: str | None = None
    outputs: Mapping[str, OutputErrors] = field(default_factory=dict)
    metric: MetricScore | None = None
    score: LabelScore | None = None
    killed: bool = False  # its build or run was killed, which says nothing about the plan
    outlier_rows: str | None = None  # an output whose outlier rows raise the `bound` above 1
    # The inputs of `bound`: each sample's errors, and the ratio of the rules that pool all samples.
    errors: tuple[SampleError, ...] = field(default=(), repr=False)
    shared_ratio: float = field(default=0.0, repr=False)

    @property
    def passed(self) -> bool:
        """Whether every sample is within the limit."""
        return self.failure is None

    @property
    def holds(self) -> bool:
        """Whether the samples pass with the margin that new inputs need: the acceptance test."""
        return self.passed and self.bound <= 1

    @property
    def broken(self) -> bool:
        """Whether the error is too large to come from rounding alone."""
        return self.ratio > BROKEN


@dataclass(frozen=True)
class Latency:
    """GPU time of one inference, without copies. `spread_ms` is the interquartile range."""

    median_ms: float
    spread_ms: float
    cuda_graph: bool = True

    def exceeds(self, other: Latency) -> bool:
        """Whether this latency is higher than the other by more than timing noise."""
        noise = (self.spread_ms + other.spread_ms) / 2, _NOISE_SHARE * other.median_ms, _NOISE_MS
        return self.median_ms - other.median_ms > max(noise)
