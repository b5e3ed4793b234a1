"""Rank moves to FP32 by the error that they remove for the time that they add."""

from dataclasses import dataclass

from precfix.graph.fusion import fusion_groups
from precfix.progress import Step
from precfix.results import BROKEN
from precfix.search.evaluator import Evaluator
from precfix.search.problem import Move, Proposal, to_fp32

# A region is halved while it has more than this part of the squared error, or of the limit.
_RESOLUTION = 1 / 32
_SAMPLES = 3  # the hardest so far


@dataclass(frozen=True)
class Ranked:
    """`gain` is the squared ratio to the limit that the move's nodes cause by themselves."""

    move: Move
    gain: float
    cost: float


def ranked_moves(start: Proposal, emulator: Evaluator) -> list[Ranked]:
    """Errors of separate groups add in squares, so each region is run alone in reduced precision.

    The number of runs grows only with the logarithm of the model's size.
    """
    problem, seen = start.problem, start.planner.seen
    taken = problem.unpinnable | {layer.name for layer in start.requires}
    groups = fusion_groups(seen.model, [name for name in seen.structure.rules if name not in taken])
    moves, gains = [to_fp32(group, "rounding") for group in groups], dict[int, float]()

    def share(region: range) -> float:
        emulator.progress(Step("Measuring each layer's share of the error", len(gains), len(moves)))
        alone = start.making([*moves[: region.start], *moves[region.stop :]])
        found = emulator.judge.check(alone.candidate, emulator.indices[:_SAMPLES], "broken")
        return (BROKEN if found.broken else min(found.typical, BROKEN)) ** 2

    def divide(region: range, found: float) -> None:
        if len(region) < 2 or found <= enough or not emulator.budget.grants_step():
            gains.update(dict.fromkeys(region, found / max(1, len(region))))
            return
        for half in region[: len(region) // 2], region[len(region) // 2 :]:
            divide(half, share(half))

    whole = share(range(len(moves)))
    enough = min(whole, 1) * _RESOLUTION
    divide(range(len(moves)), whole)
    lost = start.placer.losses(start.plan) if start.placer else {}
    costs = [_added_time(start, move) + max(lost.get(x.name, 0) for x in move) for move in moves]
    ranked = [Ranked(move, gains[i], costs[i]) for i, move in enumerate(moves)]
    return sorted(ranked, key=lambda entry: (-entry.gain / entry.cost, entry.cost))


def _added_time(start: Proposal, move: Move) -> float:
    """Each node also pays a part of the average, for the Casts and the fusions that it costs."""
    narrow, wide = start.problem.plain.cost, start.problem.wide.cost
    overhead = (narrow.estimate or 1) / max(1, len(narrow.by_node)) / 4
    names = (layer.name for layer in move)
    return sum(wide.by_node.get(n, 0) - narrow.by_node.get(n, 0) + overhead for n in names)
