"""Choose pins by whole regions, for an error that is spread over many nodes.

No few nodes are at fault then. What counts is how much work returns to the narrow type, and long
runs of one type keep the Casts few.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from precfix.search.budget import BudgetEnded

_MOST_TRIALS = 16
_SMALLEST_REGION = 8


def release_regions(
    nodes: Sequence[str], work: Mapping[str, float], passes: Callable[[frozenset[str]], bool]
) -> frozenset[str]:
    """From all `nodes` pinned, which is taken to pass, release the costliest regions that can go.

    `nodes` are in the graph's order. A region that cannot go is halved and queued again.
    """
    pinned = frozenset(nodes)
    queue: list[tuple[float, int, int]] = []

    def halve(start: int, end: int) -> None:
        middle = (start + end) // 2
        for low, high in (
            ((start, middle), (middle, end)) if end - start >= 2 * _SMALLEST_REGION else ()
        ):
            heapq.heappush(
                queue, (-sum(work.get(name, 0.0) for name in nodes[low:high]), low, high)
            )

    halve(0, len(nodes))
    with suppress(BudgetEnded):
        for _ in range(_MOST_TRIALS):
            if not queue:
                break
            _, start, end = heapq.heappop(queue)
            if passes(fewer := pinned.difference(nodes[start:end])):
                pinned = fewer
            else:
                halve(start, end)
    return pinned
