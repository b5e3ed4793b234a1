"""Find the shortest prefix of some moves that meets the acceptance test, and prune it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from precfix.search.evaluator import Evaluator
from precfix.search.problem import Move, Proposal

T = TypeVar("T")
# A result of so few nodes is pruned again, with each node as a move of its own.
_FEW_NODES = 48


class Stopped(Exception):
    """The user's budget refuses the next trial."""


def promote(
    start: Proposal, moves: Sequence[Move], evaluator: Evaluator, *, ranked: bool = True
) -> Proposal:
    """Replace the moves of `start` by some of `moves`, which together meet the test.

    `ranked` says that the order is informative, so that short prefixes are tried first.
    """

    def holds(chosen: list[Move]) -> bool:
        trial = start.making(chosen)
        allowed = evaluator.trial(trial) or evaluator.budget.grants_step()
        if not (accuracy := evaluator.accuracy(trial, "rejected") if allowed else None):
            raise Stopped
        if accuracy.holds:
            left = min(len(chosen), 2 * math.ceil(math.log2(len(moves) + 1)) + len(search.needed))
            evaluator.expected = len(evaluator.trials) + max(left, len(search.needed))
        return accuracy.holds

    evaluator.expected = len(evaluator.trials) + 3 * math.ceil(math.log2(len(moves) + 1))
    search = Pruning(moves, holds)
    try:
        search.run(ranked=ranked)
        layers = [layer for move in search.best for layer in move]
        if len(search.best) < len(layers) <= _FEW_NODES and not start.planner.int8:
            evaluator.explain(f"{len(layers)} nodes are left, so each is tried by itself")
            search = Pruning([(layer,) for layer in layers], holds)
            search.run(ranked=False)
    except Stopped:
        return start.making(search.best)
    return replace(start.making(search.best), minimal_on=evaluator.name)


class Pruning(Generic[T]):
    """Shrinks `items`, which pass together, until none can go. Earlier ones are kept by preference.

    The shortest passing prefix ends in an item that is needed. That is set aside, and the search
    repeats before it, which takes about k log n trials for k needed items. `best` always passes.
    """

    def __init__(self, items: Sequence[T], passes: Callable[[list[T]], bool]) -> None:
        self.best, self.needed, self._passes = list(items), list[T](), passes

    def run(self, *, ranked: bool) -> None:
        pool, stride = self.best, 0
        # While needed items lie side by side, those found so far are unlikely to be all.
        while pool and not (stride != 1 and self._try(self.needed)):
            if not (length := self._shortest_prefix(pool, stride, ranked and not self.needed)):
                break
            stride = len(pool) - length + 1 if self.needed else 0
            self.needed, pool = [pool[length - 1], *self.needed], pool[: length - 1]
        # Errors can cancel, so passing is not quite monotonic: go round until no item can go.
        position, kept = 0, 0
        while kept < len(self.best):
            position = (position - 1) % len(self.best)
            dropped = self._try(self.best[:position] + self.best[position + 1 :])
            kept = 0 if dropped else kept + 1

    def _try(self, items: list[T]) -> bool:
        if (passed := self._passes(items)) and len(items) <= len(self.best):
            self.best = items
        return passed

    def _shortest_prefix(self, pool: list[T], stride: int, from_front: bool) -> int:
        """Gallop from one end, then bisect. `stride` is how far back the last needed item was."""
        fails, works = (-1 if stride == 1 else 0), len(pool)
        guess = 2 if from_front else works - stride
        while fails < guess < works:
            if self._try(pool[:guess] + self.needed):
                works, guess, stride = guess, guess - 2 * stride, 2 * stride
            else:
                fails, guess = guess, guess * 4 if from_front else guess
        while works - fails > 1:
            middle = (works + fails) // 2
            passed = self._try(pool[:middle] + self.needed)
            fails, works = (fails, middle) if passed else (middle, works)
        return works
