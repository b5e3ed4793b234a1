"""Measure how many points a candidate loses against the reference, with a confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from precfix.checks.labels.metric import Record, Scorer

# The bootstrap draws are scored a few at a time, to limit memory use.
_ROUNDS, _DRAWS_AT_ONCE = 16, 25
_MOST_CLASSES = 5


@dataclass(frozen=True)
class Drop:
    """The scores of the reference and of the candidate, in points.

    `low` and `high` bound the 95% confidence interval of `reference - score`, and `deviation` is
    its standard deviation. `classes` are the classes that lower the score most, each with the
    points that it loses.
    """

    reference: float
    score: float
    low: float
    high: float
    deviation: float
    classes: tuple[tuple[str, float], ...]


def paired_drop(scorer: Scorer, reference: Sequence[Record], candidate: Sequence[Record]) -> Drop:
    """Return the drop between two sets of records for the same images, in the same order.

    The interval comes from a paired bootstrap, which draws the same images for both sides. The
    draws depend only on the number of images.
    """
    (names, before), (_, after) = scorer.tally(reference), scorer.tally(candidate)
    lost = (before.points - after.points)[:, 0]
    costliest = np.argsort(-lost * before.shares[:, 0], kind="stable")[:_MOST_CLASSES]
    (_, ours), (_, theirs) = scorer.tallier(reference), scorer.tallier(candidate)
    random, count, drops = np.random.default_rng(0), len(reference), list[float]()
    for _round in range(_ROUNDS):
        weights = random.multinomial(count, np.full(count, 1 / count), _DRAWS_AT_ONCE).T
        drops.extend(ours(weights).scores - theirs(weights).scores)
    low, high = np.quantile(drops, (0.025, 0.975))
    return Drop(
        float(before.scores[0]),
        float(after.scores[0]),
        float(low),
        float(high),
        float(np.std(drops, ddof=1)),
        tuple((names[n], float(lost[n])) for n in costliest if lost[n] > 0),
    )
