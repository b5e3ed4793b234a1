"""Propose the starts of ladders.

A start is one form of the model under one set of scales, with the FP32 layers that it requires.
"""

import math
from collections.abc import Iterable, Iterator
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
# Scales that allow for larger inputs, or that reduce underflow, may raise the time by this factor.
_NEGLIGIBLE = 1.02
# Above this predicted error/tolerance ratio, zero-overhead scales with less underflow are tried.
_AMPLE = 0.5
# Layers with these faults need only the range of FP32, which TF32 has too.
_OF_RANGE = ("overflow", "accumulator", "underflow")


def promising_starts(
    forms: Iterable[Problem], emulator: Evaluator, *, every: bool
) -> list[Proposal]:
    """Return the most accurate start of each form, and the one with the least FP32.

    A start that gives NaN but has less FP32 may still be the cheaper one to fix. Unless `every`
    form is wanted, the forms after the first that passes with no FP32 layer are left out.
    """
    chosen: list[Proposal] = []
    for form in forms:
        pool = _starts(form, emulator)
        least = min(start.price for start in pool)
        cheapest = most_promising([start for start in pool if start.price == least], emulator)
        best = most_promising(pool, emulator)
        chosen += dict.fromkeys((best, cheapest))
        is_enough = emulator.has_margin(best) and not best.plan.pinned and not every
        if is_enough or emulator.budget.ended:
            break
    return chosen


def _starts(problem: Problem, emulator: Evaluator) -> list[Proposal]:
    """Measure scales with less and less underflow, until one set passes with an ample margin."""
    found: list[Proposal] = []
    for proposal in _proposals(problem):
        if found and not emulator.budget.grants_step():
            break
        if found and not _may_improve(proposal, most_promising(found, emulator), emulator):
            continue
        emulator.measure([proposal])
        found.append(proposal)
        if emulator.has_margin(proposal) and emulator.measured(proposal).bound <= _AMPLE:
            break
    return found


def _may_improve(proposal: Proposal, best: Proposal, emulator: Evaluator) -> bool:
    """Whether a proposal is worth a full trial.

    An accepted start is replaced only by scales that cost no latency and cover the same inputs.
    """
    if emulator.measured(best).broken:
        return True
    if proposal.price > best.price:
        return False
    if emulator.has_margin(best):
        scaled = bool(proposal.planner.solution.exponents)
        if not (
            scaled and proposal.time <= _NEGLIGIBLE * best.time and _reach(proposal) >= _reach(best)
        ):
            return False
    return proposal.price < best.price or _is_better_on_hard_samples(proposal, best, emulator)


def _is_better_on_hard_samples(proposal: Proposal, best: Proposal, emulator: Evaluator) -> bool:
    """Whether a proposal is clearly better on the samples that are hardest for `best`."""
    errors = emulator.measured(best).errors
    hardest = max(errors, key=lambda each: each.ratio), max(errors, key=lambda each: each.rows)
    found = emulator.comparator.check(proposal.candidate, [each.index for each in hardest])
    before = {each.index: each.ratio for each in hardest}
    return any(each.ratio < _CLEARLY * before.get(each.index, 0) for each in found.errors)


def _reach(proposal: Proposal) -> int:
    """Count the levels of larger-than-sampled inputs that the proposal's scales allow for."""
    problem = proposal.problem
    steps = problem.stats.beyond_samples(problem.options.headroom)
    return sum(_fits(proposal.planner, stats) for stats in steps)


def _fits(planner: Planner, stats: Statistics) -> bool:
    return replace(planner, stats=stats).unfit.keys() <= planner.unfit.keys()


def most_promising(proposals: list[Proposal], evaluator: Evaluator) -> Proposal:
    """Pick the first start that is about as accurate as the best one.

    Only the starts with finite outputs and the least FP32 compete.
    """

    def rank(proposal: Proposal) -> tuple[bool, float, bool]:
        accuracy = evaluator.measured(proposal)
        return accuracy.broken, proposal.price, not accuracy.holds

    level = [p for p in proposals if rank(p) == min(map(rank, proposals))]
    if not evaluator.has_margin(level[0]):  # rewrites round less, which the weights' error may hide
        least = min(_mean_ratio(evaluator.measured(p)) for p in level)
        near = [p for p in level if _mean_ratio(evaluator.measured(p)) <= 2 * least]
        level = [p for p in near if len(p.plan.rewrites) == max(len(q.plan.rewrites) for q in near)]
    errors = {p: _mean_ratio(evaluator.measured(p)) for p in level}
    return next(p for p in level if _CLEARLY * errors[p] <= min(errors.values()))


def _mean_ratio(accuracy: Accuracy) -> float:
    """Return the RMS of the error/tolerance ratios, which is less noisy than the bound."""
    ratios = [max(each.ratio, accuracy.shared_ratio) for each in accuracy.errors]
    return math.hypot(*ratios) / math.sqrt(len(ratios)) if ratios else math.inf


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
    """Yield zero-overhead scales that allow for larger inputs than those of `base` do."""
    problem, planner = base.problem, base.planner
    for stats in problem.stats.beyond_samples(problem.options.headroom):
        if _fits(planner, stats):
            return
        wider = _scaled(problem, stats, budget)
        fits = wider.planner.unfit.keys() <= planner.unfit.keys()
        cheap = bool(stats.input_ranges) or wider.time <= _NEGLIGIBLE * base.time
        pins = wider.planner.solution.pins <= planner.solution.pins
        if fits and cheap and pins and wider.price <= base.price:
            yield wider


def _scaled(problem: Problem, stats: Statistics, budget: UnderflowBudget | None) -> Proposal:
    """Solve for scales under one budget.

    Where the solver would keep a node in FP32 because of underflow, the error model decides.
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
