"""The acceptance test: from the samples' errors, estimate how often a new input fails.

It is a pure function of those errors. Two tails are fitted, and the worse one counts: that of whole
samples, and that of single rows, of which the samples hold many more.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from precfix.results import Accuracy, SampleError

# A plan is accepted if at most this share of new inputs is expected to fail.
ACCEPTED_RATE = 0.01
# Logarithms of errors are taken to vary by at least about this much, with the weight of two
# samples. Below six samples, that assumption also stands in for the missing ones.
_USUAL_SPREAD, _USUAL_WEIGHT, _ENOUGH = 0.2, 2, 6
# A sample that is far better than the worst says little of how bad the next one can be.
_FLOOR = 1 / 32
# Among fewer rows, a bad one shows in its sample's error. The tail is fitted to the worst few.
MANY_ROWS, WORST_ROWS = 256, 32


@dataclass(frozen=True)
class Risk:
    """99 in 100 new inputs are expected to stay within `bound` of the limit.

    `rate` is the share that is expected beyond the limit. `by_rows` says that rare rows set both.
    """

    bound: float
    rate: float
    by_rows: bool = False


def assess(errors: Iterable[SampleError], shared: float = 0.0) -> Risk:
    """Estimate the risk from samples that the plan was not fitted to.

    `shared` is the ratio under the rules that judge all samples together, such as a metric.
    """
    counted = [each for each in errors if each.unit is not None]
    units: dict[int | None, SampleError] = {}
    for each in sorted(counted, key=lambda each: each.ratio):
        units[each.unit] = each
    ratios = [each.ratio for each in units.values()]
    if not ratios or max(*ratios, shared) == math.inf:
        return Risk(math.inf, 1.0)
    if not max(*ratios, shared):  # nothing differed, so there is no margin to go by
        return Risk(0.0, 1 / (len(ratios) + 1))
    # A unit's ratio is the worst of its samples', which chance moves less.
    noise = float(np.mean([each.noise for each in counted if each.ratio] or 0))
    noise *= math.sqrt(len(ratios) / len(counted))
    risks = [_of_samples([max(ratio, shared) for ratio in ratios], noise)]
    if max(ratios):  # a shared ratio lifts all samples to one level, and hides how much they vary
        risks += [_of_samples(ratios, noise), _of_rows([*units.values()])]
    return replace(max(risks, key=lambda risk: risk.bound), rate=max(risk.rate for risk in risks))


def with_risk(accuracy: Accuracy, errors: Sequence[SampleError], shared: float) -> Accuracy:
    """Give a measurement the risk that these errors support."""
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
    """Student's prediction limit on the logarithms. `noise` is a spread that is known to exist."""
    count, logs = len(ratios), np.log(np.maximum(ratios, _FLOOR * max(ratios)))
    mean, squares = float(logs.mean()), count * float(logs.var())
    usual = _USUAL_SPREAD * (1.5 if count == 1 else 1)  # one sample cannot show that it is more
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
    """Extend a power law from the worst rows to the one that would fail a usual sample by itself.

    A row near a threshold amplifies rounding as one over its distance, so no tail is heavier than
    1 / x. Lomax's distribution allows for the error of Hill's estimate from so few rows. Fewer rows
    than samples are used, so that a bad row that every sample has is not taken for a rare one.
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
