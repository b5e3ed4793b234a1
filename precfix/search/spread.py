"""Choose pins by groups, for an error that is spread over many nodes.

No few nodes are at fault then. What counts is how much work stays in the narrow type.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from precfix.graph.model import SHAPE_READERS, Model
from precfix.graph.rules import CONVS, MOVEMENT
from precfix.repairs.solver import HEAVY
from precfix.search.budget import BudgetEnded

_SMALLEST_REGION = 8
# With fewer, products are not where the time goes, and no other node is cheap beside them.
_FEWEST_PRODUCTS = 4
# More would gain little speed, and each is a chance for a set to pass by luck.
_DEPTH_TRIALS, _CLOSE_ENOUGH = 5, 1.2
_CONV_ENDINGS = frozenset({"Add", "Relu", "MaxPool"})


class Groups:
    """Sets of pins that cost little time, since nearly all products stay narrow.

    They begin with the way in: it sees the raw inputs, whose small differences all else enlarges.
    """

    def __init__(self, model: Model, pinnable: Sequence[str]) -> None:
        nodes = [model.nodes[name] for name in pinnable]
        enough = sum(node.kind in HEAVY for node in nodes) >= _FEWEST_PRODUCTS
        self._model, self._nodes = model, nodes if enough else []
        self._depths = _depths(model)
        self.half_depth = max(self._depths.values(), default=0) // 2

    def cheap(self) -> list[frozenset[str]]:
        """The first product; each Softmax too, so that attention sums in FP32; every light node."""
        entry = self._way_in(1)
        softmax = entry.union(node.name for node in self._nodes if node.kind == "Softmax")
        return list(filter(None, dict.fromkeys((entry, softmax, self.with_light_nodes(entry)))))

    def depth_of(self, names: Iterable[str]) -> int:
        """That of the shortest way in which holds all these nodes."""
        results = (self._model.nodes[name].outputs[0] for name in names)
        return max((self._depths.get(name, 0) for name in results), default=0)

    def shallowest(
        self,
        suffices: Callable[[frozenset[str]], bool],
        first: int = 0,
        is_fast: Callable[[frozenset[str]], bool] = lambda _: False,
    ) -> frozenset[str] | None:
        """Every light node, and about the shortest way in that suffices, or one that `is_fast`.

        The trials begin at the depth `first`. Until one suffices, they go on to half the model's
        depth, so that a search which is cut short has an answer. Then each halves the ratio of the
        bounds, so a short way is found as closely as a long one.
        """
        found, fails, works = None, 0, max(self.half_depth, first)
        depth = first or works
        with suppress(BudgetEnded):
            for _ in range(_DEPTH_TRIALS if self._nodes and depth else 0):
                if suffices(pins := self.with_light_nodes(self._way_in(depth))):
                    found, works = pins, depth
                else:
                    fails = depth
                if fails == works or (found and works <= _CLOSE_ENOUGH * (fails + 1)):
                    break
                if found is pins and is_fast(pins):
                    break
                depth = max(round(math.sqrt(max(fails, 1) * works)), fails + 1) if found else works
        return found

    def _way_in(self, depth: int) -> frozenset[str]:
        return frozenset(
            node.name
            for node in self._nodes
            if self._depths.get(node.outputs[0], math.inf) <= depth
        )

    def with_light_nodes(self, pinned: frozenset[str]) -> frozenset[str]:
        """Those that are no product fuse into their neighbours.

        The sum and the Relu that end an unpinned Conv stay with it: in FP32 they slow it down.
        """
        found, in_convs = set(pinned), set[str]()
        for node in (node for node in self._nodes if node.name not in pinned):
            ends_conv = node.kind in _CONV_ENDINGS and not in_convs.isdisjoint(node.inputs)
            if ends_conv or node.kind in CONVS:
                in_convs.update(node.outputs)
            elif node.kind not in HEAVY | MOVEMENT:
                found.add(node.name)
        return frozenset(found)


def _depths(model: Model) -> dict[str, int]:
    """The most products between a float input and each tensor."""
    depths = dict.fromkeys(filter(model.is_float, model.graph.inputs), 0)
    for node in model.nodes.values():
        reached = [depths[name] for name in node.operands if name in depths]
        if reached and node.kind not in SHAPE_READERS:
            depths |= dict.fromkeys(node.outputs, max(reached) + (node.kind in HEAVY))
    return depths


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
