"""The starts of a ladder: the model under each set of scales, with the layers that it requires."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precfix.calibration.statistics import Statistics
from precfix.plan import Layer
from precfix.repairs.planner import Planner
from precfix.repairs.solver import UNDERFLOW_BUDGETS, Solution, UnderflowBudget, solve, underflows
from precfix.results import Accuracy
from precfix.search.evaluator import Evaluator
from precfix.search.problem import Problem, Proposal

# A later start must be this much more accurate than an earlier one, which changes less.
_CLEARLY = 0.8
# Scales for inputs beyond real samples, or for less underflow, may add this share to the time.
_FREE = 1.02
# A start with a higher bound gains from scales with less underflow, if those are free.
_AMPLE = 0.5
# The faults of these layers are in their range, which TF32 has too.
_OF_RANGE = ("overflow", "accumulator", "underflow")


def starts(problem: Problem, emulator: Evaluator) -> list[Proposal]:
    """Measure scales with ever less underflow, until some are accepted with an ample margin."""
    found: list[Proposal] = []
    for proposal in _proposals(problem):
        if found and not emulator.budget.grants_step():
            break
        if found and not _may_improve(proposal, most_promising(found, emulator), emulator):
            continue
        emulator.measure([proposal])
        found.append(proposal)
        if emulator.holds(proposal) and accuracy_of(proposal, emulator).bound <= _AMPLE:
            break
    return found


def _may_improve(proposal: Proposal, best: Proposal, emulator: Evaluator) -> bool:
    """An accepted start gives way only to scales that cost nothing and cover as much."""
    if accuracy_of(best, emulator).broken:
        return True
    if proposal.price > best.price:
        return False
    if emulator.holds(best):
        scaled = bool(proposal.planner.solution.exponents)
        if not (scaled and proposal.time <= _FREE * best.time and _reach(proposal) >= _reach(best)):
            return False
    return proposal.price < best.price or _is_better_where_it_counts(proposal, best, emulator)


def _is_better_where_it_counts(proposal: Proposal, best: Proposal, emulator: Evaluator) -> bool:
    """Try the samples that are hardest for the best so far, and those with its worst rows."""
    errors = accuracy_of(best, emulator).errors
    hardest = max(errors, key=lambda each: each.ratio), max(errors, key=lambda each: each.rows)
    found = emulator.comparator.check(proposal.candidate, [each.index for each in hardest])
    before = {each.index: each.ratio for each in hardest}
    return any(each.ratio < _CLEARLY * before.get(each.index, 0) for each in found.errors)


def _reach(proposal: Proposal) -> int:
    """How many of the steps beyond the samples its scales allow for."""
    problem = proposal.problem
    steps = problem.stats.beyond_samples(problem.options.headroom)
    return sum(_fits(proposal.planner, stats) for stats in steps)


def _fits(planner: Planner, stats: Statistics) -> bool:
    return replace(planner, stats=stats).unfit.keys() <= planner.unfit.keys()


def most_promising(proposals: list[Proposal], evaluator: Evaluator) -> Proposal:
    """Of the unbroken starts with the least FP32, pick the first that is about the best."""

    def standing(proposal: Proposal) -> tuple[bool, float, bool]:
        accuracy = accuracy_of(proposal, evaluator)
        return accuracy.broken, proposal.price, not accuracy.has_margin

    level = [p for p in proposals if standing(p) == min(map(standing, proposals))]
    if not evaluator.holds(level[0]):  # rewrites round less, which the weights' error may hide
        least = min(_mean_ratio(accuracy_of(p, evaluator)) for p in level)
        near = [p for p in level if _mean_ratio(accuracy_of(p, evaluator)) <= 2 * least]
        level = [p for p in near if len(p.plan.rewrites) == max(len(q.plan.rewrites) for q in near)]
    errors = {p: _mean_ratio(accuracy_of(p, evaluator)) for p in level}
    return next(p for p in level if _CLEARLY * errors[p] <= min(errors.values()))


def _mean_ratio(accuracy: Accuracy) -> float:
    """The root mean square, which weighs a bad sample, and is steadier than the bound."""
    ratios = [max(each.ratio, accuracy.shared_ratio) for each in accuracy.errors]
    return math.hypot(*ratios) / math.sqrt(len(ratios)) if ratios else math.inf


def accuracy_of(proposal: Proposal, evaluator: Evaluator) -> Accuracy:
    return evaluator.trials[proposal.candidate.fingerprint].accuracy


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
        cheap = bool(stats.input_ranges) or wider.time <= _FREE * base.time
        pins = wider.planner.solution.pins <= planner.solution.pins
        if fits and cheap and pins and wider.price <= base.price:
            yield wider


def _scaled(problem: Problem, stats: Statistics, budget: UnderflowBudget | None) -> Proposal:
    """Solve for scales under one budget.

    Where the solver would pin a node against underflow, the error model decides.
    """
    solution, pinned = Solution(), frozenset(problem.required)
    if budget:
        solution = solve(stats, budget, problem.options.headroom, pinned, problem.unpinnable)
    planner = problem.planner(stats, solution)
    required = {k: why for k, why in planner.unfit.items() if k not in problem.unpinnable}
    layers = tuple(
        problem.in_fp32(name, why) if why in _OF_RANGE else Layer(name, why)
        for name, why in (required | problem.required).items()
    )
    label = budget.name if budget and solution.exponents else "unscaled"
    label = " + ".join((*problem.rewrites, label))
    return Proposal(label, problem, planner, layers, placer=problem.placer)
