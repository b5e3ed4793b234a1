"""Find the fastest rung that stays within a budget of points, by scoring only a few.

One rung's drop is noisy: on a few hundred images, its interval is about as wide as the budget. So
the drops of all scored rungs are fitted together, as a power of the error that the ladder predicts.
A rung is chosen if both its own drop and that curve stay within the budget.
"""

from collections.abc import Mapping, Sequence

from precfix.results import Accuracy, LabelScore
from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Rung
from precfix.search.problem import Proposal

_POWER = 2.0
# The curve's relative error. It gives rungs far from the budget less weight in the fit.
_MISFIT = 0.5
# Once a rung passes, another is scored only if it saves this fraction of the time, up to a count.
_WORTH_SCORING, _MOST_SCORED = 0.015, 4
# After a miss, the next rung must be expected to use no more of the budget than this.
_AFTER_A_MISS = 0.7


def climb_by_score(rungs: Sequence[Rung], evaluator: Evaluator, first: int) -> Proposal | None:
    """Return a rung that is accepted, or None if not even the last is."""
    tried: dict[int, Accuracy] = {}
    index, chosen = first, None
    while index not in tried and (accuracy := evaluator.accuracy(rungs[index].proposal)):
        tried[index] = accuracy
        passing = [each for each, found in tried.items() if found.holds]
        index = _fastest_expected(rungs, tried, min(passing, default=len(rungs) - 1))
        chosen = min(
            (each for each in passing if each >= index), default=max(passing, default=None)
        )
        if chosen is None:
            continue
        gain = 1 - rungs[index].proposal.time / rungs[chosen].proposal.time
        is_settled = chosen >= index and gain < _WORTH_SCORING
        if is_settled or len(tried) >= _MOST_SCORED or not evaluator.budget.grants_step():
            break
    return None if chosen is None else rungs[chosen].proposal


def _fastest_expected(rungs: Sequence[Rung], tried: Mapping[int, Accuracy], passes: int) -> int:
    """Find the first rung that is expected to pass, above all that have failed below `passes`."""
    scored = [(rungs[i].error, each.score) for i, each in tried.items() if each.score]
    limits = [_error_at_budget(scored)] if scored else []
    failed = max((i for i, each in tried.items() if not each.holds and i <= passes), default=-1)
    for index, accuracy in tried.items():
        if accuracy.bound > 0 and not accuracy.broken:  # the checks beside the labels
            limits.append(rungs[index].error / accuracy.bound)
    if failed >= 0:
        if tried[failed].broken and not tried[failed].score:
            return (failed + passes + 1) // 2 if failed < passes else passes
        limits.append(rungs[failed].error / max(1.0, tried[failed].ratio) * _AFTER_A_MISS**0.5)
    limit = min(limits, default=rungs[0].error)
    fitting = (i for i in range(failed + 1, len(rungs)) if rungs[i].error <= limit)
    return next(fitting, len(rungs) - 1)


def _error_at_budget(scored: Sequence[tuple[float, LabelScore]]) -> float:
    """Fit the drop as slope * error ** power, and solve that for the budget."""
    points = [(error**_POWER, score) for error, score in scored if error]
    expected = [max(score.drop, 0.0) for _, score in points]
    slope = 0.0
    for _ in range(4):  # the weights depend on the fit
        weights = [
            1 / (max(score.deviation, score.budget / 4) ** 2 + (_MISFIT * drop) ** 2)
            for (_, score), drop in zip(points, expected, strict=True)
        ]
        pairs = list(zip(weights, points, strict=True))
        power = sum(weight * x * x for weight, (x, _) in pairs) or 1.0
        slope = max(0.0, sum(weight * x * score.drop for weight, (x, score) in pairs) / power)
        expected = [slope * x for x, _ in points]
    return float((scored[0][1].budget / slope) ** (1 / _POWER)) if slope else float("inf")
