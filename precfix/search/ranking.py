"""Rank moves by the error that they remove for the time that they add."""

from dataclasses import dataclass

from precfix.precision.fusion import fusion_groups
from precfix.progress import Step
from precfix.repairs.cost import INT8_TIME
from precfix.results import BROKEN
from precfix.search.evaluator import Evaluator
from precfix.search.problem import INACCURATE, Move, Proposal, to_fp16, to_fp32

# A region is halved while it has more than this part of the squared error, or of the limit.
# INT8 has error in every layer and keeps those with the least, so it tells smaller ones apart.
_RESOLUTION, _INT8_RESOLUTION = 1 / 32, 1 / 512
_SAMPLES = 3  # the hardest so far


@dataclass(frozen=True)
class Ranked:
    """A move, with what it gains and costs.

    `gain` is the squared ratio to the limit that the move's nodes cause by themselves.
    """

    move: Move
    gain: float
    cost: float


def ranked_for_fp32(start: Proposal, emulator: Evaluator) -> list[Ranked]:
    problem, stats = start.problem, start.planner.stats
    taken = problem.unpinnable | {layer.name for layer in start.requires}
    groups = fusion_groups(
        stats.model, [name for name in stats.structure.rules if name not in taken]
    )
    moves = [to_fp32(group, "rounding") for group in groups]
    lost = start.placer.losses(start.plan) if start.placer else {}
    costs = [_added_time(start, move) + max(lost.get(x.name, 0) for x in move) for move in moves]
    return _ranked(start.making([]), moves, costs, emulator)


def ranked_for_fp16(start: Proposal, emulator: Evaluator) -> list[Ranked]:
    """The groups that `start` has in INT8."""
    assert start.planner.int8
    times = start.problem.plain.cost.by_node
    groups = [names for names in start.planner.int8.groups if names[0] in start.plan.int8]
    moves = [to_fp16(start, names, INACCURATE) for names in groups]
    costs = [(1 - INT8_TIME) * sum(times[name] for name in names) or 1.0 for names in groups]
    return _ranked(start, moves, costs, emulator)


def _ranked(
    start: Proposal, moves: list[Move], costs: list[float], emulator: Evaluator
) -> list[Ranked]:
    """Errors of separate groups add in squares, so each region is run alone without its moves.

    The number of runs grows only with the logarithm of the model's size.
    """
    gains: dict[int, float] = {}

    def error(region: range) -> float:
        emulator.progress(Step("Measuring each layer's share of the error", len(gains), len(moves)))
        alone = start.making([*start.moves, *moves[: region.start], *moves[region.stop :]])
        found = emulator.comparator.check(alone.candidate, emulator.indices[:_SAMPLES], "broken")
        return (BROKEN if found.broken else min(found.typical, BROKEN)) ** 2

    def share(region: range) -> float:
        return max(0.0, error(region) - floor)

    def divide(region: range, found: float) -> None:
        if len(region) < 2 or found <= enough or not emulator.budget.grants_step():
            gains.update(dict.fromkeys(region, found / max(1, len(region))))
            return
        for half in region[: len(region) // 2], region[len(region) // 2 :]:
            divide(half, share(half))

    floor = error(range(0)) if start.planner.int8 else 0.0  # what FP16 leaves
    whole = share(range(len(moves)))
    enough = min(whole, 1) * (_INT8_RESOLUTION if start.planner.int8 else _RESOLUTION)
    divide(range(len(moves)), whole)
    ranked = [Ranked(move, gains[i], costs[i]) for i, move in enumerate(moves)]
    return sorted(ranked, key=lambda entry: (-entry.gain / entry.cost, entry.cost))


def _added_time(start: Proposal, move: Move) -> float:
    """Each node also pays a part of the average, for the Casts and the fusions that it costs."""
    reduced, fp32 = start.problem.plain.cost, start.problem.fp32.cost
    overhead = (reduced.estimate or 1) / max(1, len(reduced.by_node)) / 4
    names = (layer.name for layer in move)
    return sum(fp32.by_node.get(n, 0) - reduced.by_node.get(n, 0) + overhead for n in names)
