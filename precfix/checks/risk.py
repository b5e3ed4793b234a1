"""The acceptance test, which estimates from the samples' errors how often a new input fails.

It is a pure function of those errors. Two distributions are fitted, and the worse estimate is used.
One describes the errors of whole samples. The other describes the errors of single rows, such as
tokens, of which there are many more.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from precfix.results import Accuracy, SampleError

# A plan is accepted if at most this share of new inputs is expected to fail.
ACCEPTED_RATE = 0.01
# The prior standard deviation of the logarithm of the error, which has the weight of two samples.
# With fewer than six samples, the prior also adds degrees of freedom.
_USUAL_SPREAD, _USUAL_WEIGHT, _ENOUGH = 0.2, 2, 6
# Ratios are raised to at least this fraction of the worst one, because a very accurate sample says
# little about how bad the next one can be.
_FLOOR = 1 / 32
# In an output with fewer than MANY_ROWS rows, an outlier row already shows in the sample's error.
# In larger outputs, the tail is fitted to the WORST_ROWS worst rows.
MANY_ROWS, WORST_ROWS = 256, 32


@dataclass(frozen=True)
class Risk:
    """The predicted error on new inputs.

    `bound` is the 99th percentile of the error/tolerance ratio, and `rate` is the share of inputs
    that is expected to fail. `by_rows` means that outlier rows determine the bound.
    """

    bound: float
    rate: float
    by_rows: bool = False


def assess(errors: Iterable[SampleError], shared: float = 0.0) -> Risk:
    """Estimate the risk from samples that the plan was not calibrated on.

    `shared` is the ratio of the rules that evaluate all samples together, such as a metric.
    """
    counted = [each for each in errors if each.unit is not None]
    units: dict[int | None, SampleError] = {}
    for each in sorted(counted, key=lambda each: each.ratio):
        units[each.unit] = each
    ratios = [each.ratio for each in units.values()]
    if not ratios or max(*ratios, shared) == math.inf:
        return Risk(math.inf, 1.0)
    if not max(*ratios, shared):  # no error at all, so there is nothing to extrapolate
        return Risk(0.0, 1 / (len(ratios) + 1))
    # A unit's ratio is the maximum over its samples, which is less noisy than a single sample's.
    noise = _noise(counted) * math.sqrt(len(ratios) / len(counted))
    risks = [_of_samples([max(ratio, shared) for ratio in ratios], noise)]
    # A shared ratio raises all samples to one level and hides their variance, so the samples are
    # also fitted without it.
    if max(ratios):
        risks += [_of_samples(ratios, noise), _of_rows([*units.values()])]
    return replace(max(risks, key=lambda risk: risk.bound), rate=max(risk.rate for risk in risks))


def prior_applies(errors: Iterable[SampleError]) -> bool:
    """Whether the bound can be trusted, given that for a few samples it rests on a prior spread.

    That prior describes an error that is averaged over many values. The error of a single score
    varies far more between inputs, and can be tiny on every sample that saturates its Sigmoid.
    """
    counted = [each for each in errors if each.unit is not None]
    return len({each.unit for each in counted}) >= _ENOUGH or _noise(counted) <= _USUAL_SPREAD


def _noise(counted: Sequence[SampleError]) -> float:
    return float(np.mean([each.noise for each in counted if each.ratio] or 0))


def with_risk(accuracy: Accuracy, errors: Sequence[SampleError], shared: float) -> Accuracy:
    """Return `accuracy` with the bound and the failure rate that these errors predict."""
    risk = assess(errors, shared)
    rows = (each for each in errors if each.rows and risk.by_rows and risk.bound > 1)
    worst = max(rows, key=lambda each: each.rows, default=None)
    return replace(
        accuracy,
        bound=max(risk.bound, accuracy.ratio),
        failure_rate=risk.rate,
        outlier_rows=worst.output if worst else None,
        errors=tuple(errors),
        shared_ratio=shared,
    )


def _of_samples(ratios: Sequence[float], noise: float) -> Risk:
    """Estimate the risk with a Student's t prediction interval on the logarithms of the ratios.

    `noise` is a known lower bound on their standard deviation.
    """
    count, logs = len(ratios), np.log(np.maximum(ratios, _FLOOR * max(ratios)))
    mean, squares = float(logs.mean()), count * float(logs.var())
    usual = _USUAL_SPREAD * (1.5 if count == 1 else 1)  # one sample shows no variance
    pooled = (squares + _USUAL_WEIGHT * usual**2) / (count - 1 + _USUAL_WEIGHT)
    freedom = count - 1 + min(_USUAL_WEIGHT, max(0, _ENOUGH - count))
    widening = math.sqrt(1 + 1 / count)
    spread = math.sqrt(max(pooled, squares / freedom)) * widening
    width = max(
        stdtrit(freedom, 1 - ACCEPTED_RATE) * spread, ndtri(1 - ACCEPTED_RATE) * noise * widening
    )
    rate = max(stdtr(freedom, mean / spread), ndtr(mean / noise / widening) if noise else 0.0)
    return Risk(math.exp(mean + width), float(rate))


def _of_rows(errors: Sequence[SampleError]) -> Risk:
    """Estimate the risk from outlier rows, by fitting a power law to the worst rows.

    The power law is extrapolated to the row error that alone would fail a typical sample. A row
    near a threshold amplifies rounding error by 1 / distance, so no tail is heavier than 1 / x. The
    Lomax distribution accounts for the uncertainty of the Hill estimator on so few rows. No more
    rows than samples are used, so that a bad row that occurs in every sample is not mistaken for an
    outlier.
    """
    count = len(errors)
    rows = sorted((row for each in errors for row in each.rows if row), reverse=True)
    logs = np.log(rows[: min(count, WORST_ROWS)])
    if len(logs) < 2:
        return Risk(0.0, 0.0)
    gaps = len(logs) - 1
    excess = min(gaps, max(1e-9, float((logs - logs[-1]).sum())))
    usual = float(np.median([each.ratio for each in errors]))
    rarer = max(1.0, 1 / (count + 1) / ACCEPTED_RATE)
    worst = rows[0] * math.exp(excess * (rarer ** (1 / gaps) - 1))
    room = math.sqrt(max(0.0, 1 - usual**2))
    rate = (1 + math.log(room / rows[0]) / excess) ** -gaps if room > rows[0] else 1.0
    return Risk(math.hypot(usual, worst), rate / (count + 1), by_rows=True)
