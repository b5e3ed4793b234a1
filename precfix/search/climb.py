"""Find the fastest rung that passes with margin, in few trials."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from precfix.search.by_score import climb_by_score
from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Rung
from precfix.search.problem import Proposal

# If the error model has not found the rung in this many trials, the rest is bisected.
_GUESSES = 5
# The bound grows as a power of the predicted error: 1 for independent errors, and up to 2.
_LEAST_POWER, _MOST_POWER = 0.5, 2.5


class _Point(NamedTuple):
    """A trial: the error that was predicted for it, and the bound that was measured."""

    error: float
    bound: float


def climb(rungs: Sequence[Rung], evaluator: Evaluator, first: int = 0) -> Proposal | None:
    """Return an accepted rung whose faster neighbour is not accepted, or None if the last is not.

    The trials begin at `first`. Each one calibrates the error model, which then picks the next. No
    engine is built only to confirm that it fails. Once the budget is spent, any accepted rung
    will do.
    """
    if evaluator.comparator.scoring:
        return climb_by_score(rungs, evaluator, first)
    rejected, accepted, index, points = -1, len(rungs), first, list[_Point]()
    while accepted - rejected > 1 and (accuracy := evaluator.accuracy(rungs[index].proposal)):
        rejected, accepted = (rejected, index) if accuracy.holds else (index, accepted)
        found = accepted < len(rungs)
        if found and not evaluator.budget.grants_step():
            break
        point = _Point(rungs[index].error, accuracy.bound)
        usable = not accuracy.broken and all(0 < value < math.inf for value in point)
        points += [point] * usable
        if not usable or len(points) > _GUESSES:
            index = (rejected + accepted) // 2
            continue
        left = range(rejected + 1, accepted)
        index = next((i for i in left if _predicted(rungs[i].error, points) <= 1), accepted)
        if index == accepted and found and evaluator is not evaluator.emulator:
            break
        index = min(index, accepted - 1)
    return rungs[accepted].proposal if accepted < len(rungs) else None


def _predicted(error: float, points: Sequence[_Point]) -> float:
    """Extend the line through the last two trials, on logarithmic scales."""
    last, before, power = points[-1], points[-2:][0], 1.0
    if before.error != last.error:
        power = math.log(last.bound / before.bound) / math.log(last.error / before.error)
    return float(last.bound * (error / last.error) ** min(_MOST_POWER, max(_LEAST_POWER, power)))
