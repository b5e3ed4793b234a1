"""Choose pins by groups, for an error that is spread over many nodes.

No few nodes are at fault then. What counts is how much work stays in the narrow type.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from precfix.graph.model import SHAPE_READERS, Model
from precfix.graph.rules import MOVEMENT
from precfix.repairs.solver import HEAVY
from precfix.search.budget import BudgetEnded

_SMALLEST_REGION = 8
# With fewer, products are not where the time goes, and no other node is cheap beside them.
_FEWEST_PRODUCTS = 4


def cheap_pins(model: Model, pinnable: Sequence[str]) -> list[frozenset[str]]:
    """Ever larger sets that cost little time, since nearly all products stay narrow.

    First the way in, as far as the second product: it sees the raw inputs, whose small differences
    all else enlarges. Then each Softmax too, which makes fused attention sum in FP32. Then every
    node that computes but is no product, since those fuse into their neighbours.
    """
    nodes = [model.nodes[name] for name in pinnable]
    if sum(node.kind in HEAVY for node in nodes) < _FEWEST_PRODUCTS:
        return []
    depth = dict.fromkeys(filter(model.is_float, model.graph.inputs), 0)
    for node in model.nodes.values():
        reached = [depth[name] for name in node.operands if name in depth]
        if reached and node.kind not in SHAPE_READERS:
            depth |= dict.fromkeys(node.outputs, max(reached) + (node.kind in HEAVY))
    entry = frozenset(node.name for node in nodes if depth.get(node.outputs[0], 2) < 2)
    softmax = (node.name for node in nodes if node.kind == "Softmax")
    light = (node.name for node in nodes if node.kind not in HEAVY | MOVEMENT)
    return list(filter(None, dict.fromkeys((entry, entry.union(softmax), entry.union(light)))))


def release_regions(
    nodes: Sequence[str],
    work: Mapping[str, float],
    passes: Callable[[frozenset[str]], bool],
    trials: int,
) -> frozenset[str]:
    """From all `nodes` pinned, which is taken to pass, release the costliest regions that can go.

    `nodes` are in the graph's order, so that long runs of one type keep the Casts few. A region
    that cannot go is halved and queued again.
    """
    pinned = frozenset(nodes)
    queue: list[tuple[float, int, int]] = []

    def halve(start: int, end: int) -> None:
        if end - start >= 2 * _SMALLEST_REGION:
            middle = (start + end) // 2
            for low, high in (start, middle), (middle, end):
                cost = sum(work.get(name, 0.0) for name in nodes[low:high])
                heapq.heappush(queue, (-cost, low, high))

    halve(0, len(nodes))
    with suppress(BudgetEnded):
        for _ in range(trials):
            if not queue:
                break
            _, start, end = heapq.heappop(queue)
            if passes(fewer := pinned.difference(nodes[start:end])):
                pinned = fewer
            else:
                halve(start, end)
    return pinned
