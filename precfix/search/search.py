"""Find the fastest plan that passes with margin.

1. Solve for the scales of each form of the model, which gives the starts of the ladders.
2. Fit rounded weights and INT8 ranges to each promising start.
3. Build the start's ladder from the error model, and climb it on the emulator.
4. Where engines run, continue from the emulator's rung, and choose by measured latency.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from precfix.progress import Stages
from precfix.search.added_nodes import absolute_time
from precfix.search.choice import fp32_baseline, is_acceptable, least_wrong, sort_key
from precfix.search.climb import climb
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.fits import fitted_to_samples
from precfix.search.ladders import Ladders
from precfix.search.on_engines import search_on_engines
from precfix.search.outcome import Finalist, Outcome
from precfix.search.problem import Problem, Proposal
from precfix.search.starts import most_promising, promising_starts

# A further start gets a ladder only if it could save this fraction of the time.
_WORTH_A_LADDER = 0.02


@dataclass(frozen=True)
class SearchSpace:
    """The forms of a model that the search may choose from.

    Attributes:
        original: The model as it was given, from which the baselines are made.
        forms: The forms to search, such as the original and its rewrites. They are prepared lazily.
        explore: Whether to search every form and try faster rungs on engines. Otherwise, a
            rewritten form is used only where it needs fewer FP32 layers.
        refine: Proposes one more form, given the best plan so far. For INT8, it is the form with
            the equalization that adds nodes.
    """

    original: Problem
    forms: Iterable[Problem]
    explore: bool = False
    refine: Callable[[Finalist, Ladders, Evaluator], Problem | None] | None = None


def search(
    space: SearchSpace, emulator: Evaluator, engines: EngineEvaluator | None, stages: Stages
) -> Outcome:
    """Search on the emulator, and then on engines if there are any."""
    original, ladders = space.original, Ladders(emulator)
    finalists = _search_on_emulator(space, ladders, emulator)
    chosen, unrefined = finalists[0], None
    if space.refine and (form := space.refine(chosen, ladders, emulator)):
        refined = _search_on_emulator(SearchSpace(original, [form]), ladders, emulator)[0]
        is_faster = absolute_time(refined.best) < absolute_time(chosen.best)
        if is_faster and is_acceptable(refined.best, emulator):
            chosen, unrefined = refined, chosen
    stages.advance()
    if engines:
        finalists = finalists if space.explore else [chosen]
        chosen = search_on_engines(
            original, finalists, ladders, engines, explore=space.explore, unrefined=unrefined
        )
    stages.advance()
    return Outcome(original, chosen, ladders, emulator, engines)


def _search_on_emulator(
    space: SearchSpace, ladders: Ladders, emulator: Evaluator
) -> list[Finalist]:
    """Climb the ladder of each start that could still win, and return the best result first."""
    starts = promising_starts(space.forms, emulator.screening, every=space.explore)
    finalists: list[Finalist] = []
    while starts and (not finalists or emulator.budget.grants_step()):
        starts.remove(scaled := most_promising(starts, emulator.screening))
        accepted = [each.best.time for each in finalists if is_acceptable(each.best, emulator)]
        limit = None if space.explore else min(accepted, default=None)
        if limit is None or scaled.time < (1 - _WORTH_A_LADDER) * limit:
            start = fitted_to_samples(scaled, ladders, emulator)
            best = _fastest_rung(start, fp32_baseline(space.original), limit, ladders, emulator)
            finalists.append(Finalist(scaled, start, best))
    return sorted(finalists, key=lambda each: sort_key(each.best, emulator))


def _fastest_rung(
    start: Proposal,
    fp32: Proposal | None,
    limit: float | None,
    ladders: Ladders,
    emulator: Evaluator,
) -> Proposal:
    """Return the fastest acceptable rung above `start`, or else the one with the least error.

    `limit` is the time of the best plan so far. The rungs that are faster than both that plan and
    `fp32` come first, and then `fp32`. Slower rungs are tried only if nothing else has passed.
    """
    if emulator.has_margin(start):
        return start
    rungs = ladders.of(start).rungs
    limit = min((each for each in (limit, fp32 and fp32.time) if each), default=None)
    faster = [rung for rung in rungs if rung is rungs[0] or not limit or rung.proposal.time < limit]
    best = climb(faster, emulator)
    if not best and fp32 and (accuracy := emulator.accuracy(fp32)) and accuracy.passed:
        best = fp32
    if not best and not (fp32 and limit and limit < fp32.time):
        best = climb(rungs[len(faster) - 1 :], emulator)
    return best or least_wrong([rung.proposal for rung in rungs], emulator)
