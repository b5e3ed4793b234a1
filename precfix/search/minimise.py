"""Shrink a set that passes to one from which no single item can go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from precfix.search.budget import BudgetEnded

_FIRST_PREFIX, _PREFIX_GROWTH = 4, 4


@dataclass(frozen=True)
class Shrunk:
    """`minimal` is False if the budget ended first. The items pass either way."""

    items: frozenset[str]
    minimal: bool


def minimise(
    suspects: Sequence[str], passes: Callable[[frozenset[str]], bool], *, ranked: bool = True
) -> Shrunk:
    """All `suspects` together are taken to pass. Those that come first are kept by preference.

    The shortest passing prefix ends in an item that is needed. It is set aside and the search
    repeats before it, which takes about k log n calls for k needed items. `ranked` says that the
    order is informative, so short prefixes are tried first.
    """
    search = _Search(frozenset(suspects), passes)
    try:
        search.run(list(suspects), ranked)
    except BudgetEnded:
        return Shrunk(search.best, minimal=False)
    return Shrunk(search.best, minimal=True)


class _Search:
    def __init__(
        self, everything: frozenset[str], passes: Callable[[frozenset[str]], bool]
    ) -> None:
        self.best = everything
        self._passes = passes
        self._known = {everything: True}

    def _try(self, items: frozenset[str]) -> bool:
        if items not in self._known:
            self._known[items] = self._passes(items)
        if self._known[items] and len(items) <= len(self.best):
            self.best = items
        return self._known[items]

    def run(self, suspects: list[str], ranked: bool) -> None:
        needed, pool, stride = frozenset[str](), suspects, 0
        # While needed items lie side by side, those found so far are unlikely to be all.
        while pool and not (stride != 1 and self._try(needed)):
            length = self._shortest_prefix(needed, pool, stride, ranked and not needed)
            if not length:
                break
            stride = len(pool) - length + 1 if needed else 0
            needed, pool = needed | {pool[length - 1]}, pool[: length - 1]
        # Rounding errors can cancel, so passing is not quite monotonic: confirm every item.
        while any(
            self._try(self.best - {name}) for name in reversed(suspects) if name in self.best
        ):
            pass

    def _shortest_prefix(
        self, needed: frozenset[str], pool: list[str], stride: int, from_front: bool
    ) -> int:
        """`stride` is how far back the last needed item was, or 0 if there is no telling."""
        fails, works = (-1 if stride == 1 else 0), len(pool)
        probe = _FIRST_PREFIX if from_front else works - stride
        while fails < probe < works:
            if self._try(needed.union(pool[:probe])):
                stride *= 2
                works, probe = probe, probe - stride
            else:
                fails, probe = probe, probe * _PREFIX_GROWTH if from_front else probe
        while works - fails > 1:
            middle = (works + fails) // 2
            if self._try(needed.union(pool[:middle])):
                works = middle
            else:
                fails = middle
        return works
