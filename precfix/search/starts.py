"""The repairs that cost no time: scales, and compensated rounding of the weights."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from precfix.calibration.statistics import Statistics
from precfix.plan import Layer, RoundedWeight
from precfix.repairs.compensation import compensated_weights
from precfix.repairs.planner import Planner
from precfix.repairs.solver import UNDERFLOW_BUDGETS, Solution, UnderflowBudget, solve, underflows
from precfix.results import Accuracy
from precfix.search.evaluator import Evaluator
from precfix.search.problem import Problem, Proposal, to_fp32

# A later start must be this much more accurate than an earlier one, which changes less.
_CLEARLY = 0.8
# Scales for inputs beyond real samples, or for more margin, may add this share to the time.
_FREE = 1.02
# Kernels can double the emulated error, so a start with a higher bound gains from more margin.
_AMPLE = 0.5
# Weights that are rounded for fewer samples look better on those than on any others.
_FEWEST_TO_ROUND = 3


def starts(problem: Problem, emulator: Evaluator) -> list[Proposal]:
    """Measure scales with ever less underflow, until some hold with no move."""
    found: list[Proposal] = []
    for proposal in (proposals := _proposals(problem)):
        sound = [p for p in found if not accuracy_of(p, emulator).broken]
        if any(p.cost.fp32_work < proposal.cost.fp32_work for p in sound):
            continue
        if found and not emulator.budget.grants_step():
            break
        emulator.measure([proposal])
        if emulator.holds(proposal) and not proposal.moves:
            return [*found, _with_more_margin(proposal, proposals, emulator)]
        found.append(proposal)
    return found


def _with_more_margin(start: Proposal, later: Iterator[Proposal], emulator: Evaluator) -> Proposal:
    """Widen a thin margin by `later` scales, where they cost nothing and cover as much."""
    best = start
    while (bound := accuracy_of(best, emulator).bound) > _AMPLE and emulator.budget.grants_step():
        if not (proposal := next(later, None)) or not proposal.planner.solution.exponents:
            break
        cheap = proposal.cost.estimate <= _FREE * start.cost.estimate
        if cheap and proposal.price <= start.price and _reach(proposal) >= _reach(start):
            emulator.explain(f"{best} has little margin, so scales with less underflow are tried")
            found = emulator.accuracy(proposal)
            if found and found.holds and found.bound <= _CLEARLY * bound:
                best = proposal
    return best


def _reach(proposal: Proposal) -> int:
    """How many of the steps beyond the samples its scales allow for."""
    problem = proposal.problem
    steps = problem.stats.beyond_samples(problem.options.headroom)
    return sum(_fits(proposal.planner, stats) for stats in steps)


def _fits(planner: Planner, stats: Statistics) -> bool:
    return replace(planner, stats=stats).unfit.keys() <= planner.unfit.keys()


def most_promising(
    proposals: list[Proposal], evaluator: Evaluator, *, by_margin: bool = False
) -> Proposal:
    """Pick the best proposal.

    Of those that are not broken, with the least FP32 work, the first that is about the best. Any
    that holds is good enough, unless the choice is `by_margin`. Where none does, rewrites are
    preferred: they round less, which the rounding of the weights may still hide.
    """

    def standing(proposal: Proposal) -> tuple[bool, float, bool]:
        accuracy = accuracy_of(proposal, evaluator)
        return accuracy.broken, proposal.price, not accuracy.holds

    level = [p for p in proposals if standing(p) == min(map(standing, proposals))]
    least = min(accuracy_of(p, evaluator).bound for p in level)
    if not evaluator.holds(level[0]):
        near = [p for p in level if accuracy_of(p, evaluator).bound <= 2 * least]
        level = [p for p in near if len(p.plan.rewrites) == max(len(q.plan.rewrites) for q in near)]
        least = min(accuracy_of(p, evaluator).bound for p in level)
    return next(
        p
        for p in level
        if (evaluator.holds(p) and not by_margin)
        or _CLEARLY * accuracy_of(p, evaluator).bound <= least
    )


def accuracy_of(proposal: Proposal, evaluator: Evaluator) -> Accuracy:
    return evaluator.trials[proposal.candidate.fingerprint].accuracy


def with_rounded_weights(start: Proposal, evaluator: Evaluator, indices: list[int]) -> Proposal:
    """Keep compensated rounding where it measures better, or where a larger fault hides that."""
    planner = start.planner
    if planner.int8 or planner.base.rounded_weights or not may_round(start, evaluator, indices):
        return start
    evaluator.explain(f"{start} leaves too little margin, so its weights are rounded to cancel")
    new = start.with_weights(rounded_weights(start, evaluator, indices))
    before, after = accuracy_of(start, evaluator), evaluator.accuracy(new)
    if after and after.samples and (after.bound < before.bound or after.holds or before.broken):
        return new
    return start


def may_round(start: Proposal, evaluator: Evaluator, indices: list[int]) -> bool:
    enough = len(indices) >= _FEWEST_TO_ROUND
    return start.problem.allows("round") and enough and evaluator.budget.grants_step()


def rounded_weights(
    start: Proposal, evaluator: Evaluator, indices: list[int], int8: Collection[str] | None = None
) -> tuple[RoundedWeight, ...]:
    structure, reads = start.planner.stats.structure, start.planner.reads
    samples = map(evaluator.comparator.reference.samples.get, indices)
    return compensated_weights(structure, reads, samples, len(indices), evaluator.progress, int8)


def _proposals(problem: Problem) -> Iterator[Proposal]:
    solutions: list[Solution] = []
    for budget in (*UNDERFLOW_BUDGETS, None) if problem.allows("scale") else (None,):
        if budget and solutions and not underflows(problem.stats, solutions[-1]):
            continue
        base = _scaled(problem, problem.stats, budget)
        if base.planner.solution not in solutions:
            solutions.append(base.planner.solution)
            yield from _covering(base, budget) if budget else ()
            yield base


def _covering(base: Proposal, budget: UnderflowBudget) -> Iterator[Proposal]:
    """Scales for the widest inputs beyond the samples that cost nothing, if `base` lacks them."""
    problem, planner = base.problem, base.planner
    for stats in problem.stats.beyond_samples(problem.options.headroom):
        if _fits(planner, stats):
            return
        wider = _scaled(problem, stats, budget)
        fits = wider.planner.unfit.keys() <= planner.unfit.keys()
        cheap = bool(stats.input_ranges) or wider.cost.estimate <= _FREE * base.cost.estimate
        if fits and cheap and wider.cost.fp32_work <= base.cost.fp32_work:
            yield wider


def _scaled(problem: Problem, stats: Statistics, budget: UnderflowBudget | None) -> Proposal:
    """Solve for scales under one budget.

    The solver's own pins are moves, since the samples can tell whether they are needed.
    """
    solution, pinned = Solution(), frozenset(problem.required)
    if budget:
        solution = solve(stats, budget, problem.options.headroom, pinned, problem.unpinnable)
    planner = problem.planner(stats, solution)
    required = {k: why for k, why in planner.unfit.items() if k not in problem.unpinnable}
    required |= problem.required
    optional = solution.pins - problem.unpinnable - required.keys()
    moves = (to_fp32([name], "underflow") for name in stats.structure.rules if name in optional)
    label = budget.name if budget and solution.exponents else "unscaled"
    layers = tuple(Layer(name, why) for name, why in required.items())
    label = " + ".join((*problem.rewrites, label))
    return Proposal(label, problem, planner, layers, tuple(moves), placer=problem.placer)
