"""How many points a candidate loses against the reference, and how sure that is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from precfix.checks.labels.metric import Record, Scorer

# Draws are tallied a few at a time, which bounds the memory.
_ROUNDS, _DRAWS_AT_ONCE = 16, 25
_MOST_CLASSES = 5


@dataclass(frozen=True)
class Drop:
    """The scores of the reference and of the candidate, in points.

    `low` and `high` bound the 95% interval of `reference - score`, and `deviation` is its standard
    deviation. `classes` are those that cost the score most, each with the points that it loses.
    """

    reference: float
    score: float
    low: float
    high: float
    deviation: float
    classes: tuple[tuple[str, float], ...]


def paired_drop(scorer: Scorer, reference: Sequence[Record], candidate: Sequence[Record]) -> Drop:
    """Compare the records of the same pictures, in the same order.

    The interval comes from drawing pictures with replacement, the same ones for both sides. The
    draws depend only on the number of pictures.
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
