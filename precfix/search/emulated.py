"""The search on the emulator: choose the starts, and climb the ladder of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from precfix.results import Accuracy
from precfix.search.climb import climb
from precfix.search.evaluator import Evaluator
from precfix.search.fits import in_int8, with_rounded_weights
from precfix.search.ladder import Ladder, build_ladder
from precfix.search.problem import Problem, Proposal
from precfix.search.starts import accuracy_of, most_promising, starts
from precfix.sensitivity.error_model import WeightedSample, take_shares
from precfix.targets.formats import INT8_TARGETS

# Another form of the model is searched only if it may save this part of the time.
_WORTH_A_LADDER = 0.02
# Rounded weights are kept if they take away this part of the squared error, or of its limit.
_WORTH_ROUNDING = 0.03


class Ladders:
    """Builds each start's ladder when it is first needed."""

    def __init__(self, emulator: Evaluator) -> None:
        self._emulator, self._built = emulator, dict[Proposal, Ladder]()

    def of(self, start: Proposal) -> Ladder:
        if start not in self._built:
            self._built[start] = self._build(start)
        return self._built[start]

    def without_compensation(self, rounded: Proposal, scaled: Proposal) -> None:
        """Give `scaled` its ladder from the shares that were taken with rounded weights."""
        self._built[scaled] = build_ladder(scaled, self.of(rounded).shares.before_compensation)

    def _build(self, start: Proposal) -> Ladder:
        """The hardest samples tell most about the inputs that may fail."""
        emulator, stats = self._emulator, start.planner.stats
        reference, trial = emulator.comparator.reference, emulator.trial(start)
        ratios = {each.index: each.ratio for each in trial.accuracy.errors} if trial else {}
        indices = sorted(reference.split.distinct, key=lambda index: -ratios.get(index, 0.0))

        def weighted(index: int) -> WeightedSample:
            weights = reference.checks.weights(reference.outputs.get(index))
            return reference.samples.get(index), weights

        samples = [partial(weighted, index) for index in indices]
        names = stats.model.graph.outputs
        judged = [name for name in names if name in reference.checks.judged] or names
        values = sum(each.size for each in stats.ranges.values())
        plan = (
            start.plan if start.plan.device == start.planner.base.device else start.planner.plan({})
        )
        shares = take_shares(
            stats.structure,
            plan,
            start.problem.base.rounded_weights,
            judged,
            samples,
            values,
            emulator.progress,
        )
        return build_ladder(start, shares)


@dataclass(frozen=True)
class Found:
    """The `best` plan on the ladder of `start`, which is `scaled` with any fits to the samples."""

    scaled: Proposal
    start: Proposal
    best: Proposal


def emulated_search(
    original: Problem,
    problems: Iterable[Problem],
    ladders: Ladders,
    emulator: Evaluator,
    *,
    every: bool,
) -> list[Found]:
    """Search the forms of the model, and return what was found for each, the best first.

    With no latency to go by, a rewrite is needed only where it saves FP32. So unless `every` form
    is wanted, the search ends at the first that is accepted with none.
    """
    chosen: list[Proposal] = []
    screening = emulator.screening
    for problem in problems:
        pool = starts(problem, screening)
        least = min(start.price for start in pool)
        cheapest = most_promising([start for start in pool if start.price == least], screening)
        best = most_promising(pool, screening)
        # A broken start with less FP32 than the best may still be the cheaper one to mend.
        chosen += dict.fromkeys((best, cheapest))
        is_enough = screening.holds(best) and not best.plan.pinned and not every
        if is_enough or emulator.budget.ended:
            break
    found: list[Found] = []
    while chosen and not (found and not emulator.budget.grants_step()):
        chosen.remove(scaled := most_promising(chosen, screening))
        accepted = [each.best.time for each in found if is_acceptable(each.best, emulator)]
        if every or all(scaled.time < (1 - _WORTH_A_LADDER) * time for time in accepted):
            limit = None if every else min(accepted, default=None)
            found.append(_climbed(original, scaled, ladders, emulator, limit))
    return sorted(found, key=lambda each: _standing(each.best, emulator))


def _climbed(
    original: Problem, scaled: Proposal, ladders: Ladders, emulator: Evaluator, limit: float | None
) -> Found:
    """Only rungs that are faster than the `limit` are of interest."""
    start, quantizes = scaled, original.options.target in INT8_TARGETS
    # Beside INT8's error, the rounding of FP16 weights costs no points.
    if not (quantizes and emulator.comparator.reference.split.scored):
        emulator.measure([scaled])
        if not emulator.holds(scaled):
            start = _rounded_if_it_helps(scaled, ladders, emulator)
    if quantizes:
        emulator.measure([start := in_int8(start, emulator)])
    if emulator.holds(start):
        return Found(scaled, start, start)
    rungs, baseline = ladders.of(start).rungs, fp32_baseline(original)
    limit = min((each for each in (limit, baseline and baseline.time) if each), default=None)
    faster = [rung for rung in rungs if rung is rungs[0] or not limit or rung.proposal.time < limit]
    best = climb(faster, emulator)
    if not best and baseline and (accuracy := emulator.accuracy(baseline)) and accuracy.passed:
        best = baseline
    if not best and not (baseline and limit and limit < baseline.time):
        best = climb(rungs[len(faster) - 1 :], emulator)
    return Found(scaled, start, best or least_wrong([rung.proposal for rung in rungs], emulator))


def _rounded_if_it_helps(scaled: Proposal, ladders: Ladders, emulator: Evaluator) -> Proposal:
    """A larger error may hide the gain in a trial, and then the error model decides."""
    rounded = with_rounded_weights(scaled, emulator)
    if rounded is scaled or not (after := emulator.accuracy(rounded)) or not after.samples:
        return scaled
    if after.has_margin:
        return rounded
    shares, tolerance = ladders.of(rounded).shares, scaled.problem.options.effective_tolerance
    before, left = (each.error(scaled.precision) for each in (shares.before_compensation, shares))
    if before**2 - left**2 > _WORTH_ROUNDING * min(before, tolerance) ** 2:
        return rounded
    ladders.without_compensation(rounded, scaled)
    return scaled


def fp32_baseline(original: Problem) -> Proposal | None:
    """FP32 as trtexec builds it, where the options allow it as a result."""
    return None if original.unpinnable or original.placer else original.fp32


def is_acceptable(proposal: Proposal, evaluator: Evaluator) -> bool:
    """FP32 is what the user would otherwise ship, so it needs only to pass the samples."""
    trial = evaluator.trial(proposal)
    return bool(
        trial and (trial.accuracy.passed if proposal.is_baseline else trial.accuracy.has_margin)
    )


def _standing(proposal: Proposal, emulator: Evaluator) -> tuple[bool, tuple[float, ...], int]:
    """Acceptable plans come by their time, and the others by how near they come."""
    pins = len(proposal.plan.pinned)
    if is_acceptable(proposal, emulator):
        return False, (proposal.time,), pins
    return True, _wrongness(accuracy_of(proposal, emulator)), pins


def least_wrong(proposals: Iterable[Proposal], evaluator: Evaluator) -> Proposal:
    measured = {p: trial.accuracy for p in proposals if (trial := evaluator.trial(p))}
    return min(measured, key=lambda proposal: _wrongness(measured[proposal]))


def _wrongness(accuracy: Accuracy) -> tuple[float, ...]:
    return not accuracy.samples, not accuracy.passed, max(accuracy.bound, accuracy.ratio)
