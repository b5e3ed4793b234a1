"""Which nodes would hold values too near the format's limit under a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from precfix.analysis.ranges import SUMMING
from precfix.analysis.reference import Observations
from precfix.graph.model import Node
from precfix.graph.rules import OUT
from precfix.repairs.scaling import Reads


@dataclass(frozen=True)
class Load:
    """A magnitude that a node holds. Stored, it is `peak / 2**(power * exponent of slot)`.

    `bound` marks a partial sum's upper bound, which a kernel may or may not reach.
    """

    slot: int
    peak: float
    limit: float
    power: int = 1
    hidden: bool = False
    bound: bool = False

    @property
    def least_exponent(self) -> int:
        return math.ceil(math.log2(self.peak / self.limit) / self.power)


def loads(seen: Observations, node: Node, headroom: float) -> Iterator[Load]:
    """A constant cannot grow on other inputs, so it needs no headroom."""
    largest = seen.structure.target.largest
    for slot in seen.structure.typed_slots(node):
        if (demand := seen.demands.get((node.name, slot))) and demand.peak:
            yield Load(slot, demand.peak, largest if demand.constant else largest / headroom)
    result = seen.ranges.get(node.outputs[0])
    if result and result.accumulator:
        if node.kind in SUMMING:
            yield Load(OUT, result.accumulator, largest, hidden=True, bound=True)
        elif node.kind == "ReduceL2":
            yield Load(OUT, result.accumulator, largest / headroom, power=2, hidden=True)
        else:  # a sum of exponentials is at most the axis's length, so it needs no headroom
            yield Load(OUT, result.accumulator, largest, hidden=True)


def crowded(
    seen: Observations, exponents: Mapping[str, int], reads: Reads, headroom: float
) -> dict[str, Load]:
    """The nodes that lack headroom unless they are pinned, each with its worst load."""
    found = {}
    for name, rule in seen.structure.rules.items():
        node, worst = seen.model.nodes[name], 0
        for load in loads(seen, node, headroom):
            if load.slot < 0:
                exponent = exponents.get(node.results[~load.slot], 0)
            else:
                exponent = reads.get((name, load.slot), 0)
                if rule.flat_beyond and exponents.get(node.operands[load.slot], 0) > exponent:
                    continue  # it is clipped before it is scaled up
            if not load.bound and load.least_exponent - exponent > worst:
                found[name], worst = load, load.least_exponent - exponent
    return found
