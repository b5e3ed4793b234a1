"""Find the fastest rung that is accepted, with few trials."""

import math
from collections.abc import Sequence

from precfix.results import Accuracy
from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Rung
from precfix.search.problem import Proposal

# After so many guesses by the error model, the rest is bisected.
_GUESSES = 4


def climb(rungs: Sequence[Rung], evaluator: Evaluator, first: int = 0) -> Proposal | None:
    """Return an accepted rung whose faster neighbour is not accepted, or None if the last is not.

    The trials begin at `first`. Each one calibrates the error model, which then picks the next.
    Once the budget is spent, the first rung that is accepted will do.
    """
    rejected, accepted, index, trials = -1, len(rungs), first, 0
    while accepted - rejected > 1:
        if not (accuracy := evaluator.accuracy(rungs[index].proposal)):
            break
        rejected, accepted = (rejected, index) if accuracy.holds else (index, accepted)
        if accepted < len(rungs) and not evaluator.budget.grants_step():
            break
        trials, left = trials + 1, range(rejected + 1, accepted)
        if accuracy.broken or not math.isfinite(accuracy.bound) or trials > _GUESSES:
            index = (rejected + accepted + 1) // 2 - (accepted - rejected == 2)
            index = max(index, rejected + 1)
        else:
            enough = (i for i in left if predicted_bound(rungs[i], rungs[index], accuracy) <= 1)
            index = next(enough, accepted - 1)
    return rungs[accepted].proposal if accepted < len(rungs) else None


def predicted_bound(rung: Rung, measured: Rung, accuracy: Accuracy) -> float:
    return accuracy.bound * (rung.error / measured.error if measured.error else 1.0)
