"""Find the nodes whose values come too close to either end of the format's range under a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from precfix.calibration.floors import SPARE_BITS
from precfix.calibration.ranges import SUMMING
from precfix.calibration.statistics import Statistics
from precfix.calibration.stress import overflow_gain
from precfix.model.graph.model import Node
from precfix.model.precision.scaling_rules import OUT, tensor_at
from precfix.plan import Plan
from precfix.repairs.scaling import Reads

# A tensor that grows by less than the first factor is treated as independent of the inputs' size.
# The second factor is the most growth that is assumed, and is reached by squares.
_GROWS, _MOST_GROWTH = 1.5, 16.0


@dataclass(frozen=True)
class HeldValue:
    """A magnitude that must fit a node's format.

    It is stored as `peak / 2**(power * exponent of slot)`. A `hidden` value exists only inside the
    kernel. `bound` marks an upper bound on a partial sum, which a kernel may or may not reach.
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


def held_values(stats: Statistics, node: Node, headroom: float) -> Iterator[HeldValue]:
    """Yield each magnitude that must fit a node's format.

    A constant cannot grow on other inputs, so it needs no headroom.
    """
    largest = stats.structure.target.largest
    for slot in stats.structure.typed_slots(node):
        if (requirement := stats.requirements.get((node.name, slot))) and requirement.peak:
            yield HeldValue(
                slot, requirement.peak, largest if requirement.constant else largest / headroom
            )
        if (found := stats.ranges.get(tensor_at(node, slot))) and found.reach:
            yield HeldValue(slot, found.reach, largest)
    result = stats.ranges.get(node.outputs[0])
    if result and result.accumulator:
        further = result.reach / result.peak if result.peak else 0.0
        if node.kind in SUMMING:
            bound = result.accumulator * max(1.0, further / headroom)
            yield HeldValue(OUT, bound, largest, hidden=True, bound=True)
        elif node.kind == "ReduceL2":
            room = max(headroom, further**2)
            yield HeldValue(OUT, result.accumulator, largest / room, power=2, hidden=True)
        else:  # a sum of exponentials is at most the axis's length, so it needs no headroom
            yield HeldValue(OUT, result.accumulator, largest, hidden=True)


def hard_ceilings(stats: Statistics, node: Node) -> Iterator[tuple[int, int]]:
    """Yield each slot's largest exponent that keeps small values beyond the samples from underflow.

    These values are the lower bounds that guard a Log or a divisor, and the values that result from
    inputs that are smaller by the headroom factor. For the latter, it is enough that a scale causes
    no more underflow than plain conversion.
    """
    normal = stats.structure.target.smallest_normal
    for slot in stats.structure.typed_slots(node):
        name, requirement = tensor_at(node, slot), stats.requirements.get((node.name, slot))
        if floor := stats.floors.get((node.name, slot)):
            yield slot, math.floor(math.log2(floor / normal))
        growth = stats.ranges[name].growth if name in stats.ranges else 1.0
        if (
            requirement
            and requirement.peak
            and 0 < requirement.finest < math.inf
            and growth > _GROWS
        ):
            bits = math.floor(math.log2(requirement.finest / min(growth, _MOST_GROWTH) / normal))
            yield slot, max(0, bits + SPARE_BITS)


def underflowing(stats: Statistics, exponents: Mapping[str, int], reads: Reads) -> list[str]:
    """List the nodes that exceed a hard ceiling, and so underflow unless they are kept in FP32."""
    nodes = map(stats.model.nodes.__getitem__, stats.structure.rules)
    return [
        node.name
        for node in nodes
        if any(
            _exponent(node, s, exponents, reads) > most for s, most in hard_ceilings(stats, node)
        )
    ]


def _exponent(node: Node, slot: int, exponents: Mapping[str, int], reads: Reads) -> int:
    return reads.get((node.name, slot), 0) if slot >= 0 else exponents.get(node.results[~slot], 0)


def _is_clipped(
    stats: Statistics, node: Node, slot: int, exponents: Mapping[str, int], reads: Reads
) -> bool:
    """Whether an operand is clipped before it is scaled up, so that it cannot overflow.

    That is done for saturating functions such as Sigmoid.
    """
    is_gate = stats.structure.rules[node.name].flat_beyond is not None
    return is_gate and exponents.get(tensor_at(node, slot), 0) > _exponent(
        node, slot, exponents, reads
    )


def lacking_headroom(
    stats: Statistics, exponents: Mapping[str, int], reads: Reads, headroom: float
) -> dict[str, HeldValue]:
    """Find the nodes that lack headroom unless they are kept in FP32, each with its worst value."""
    found = {}
    for name in stats.structure.rules:
        node, worst = stats.model.nodes[name], 0
        for held in held_values(stats, node, headroom):
            exponent = _exponent(node, held.slot, exponents, reads)
            if held.bound or _is_clipped(stats, node, held.slot, exponents, reads):
                continue
            if held.least_exponent - exponent > worst:
                found[name], worst = held, held.least_exponent - exponent
    return found


def overflow_factor(stats: Statistics, plan: Plan, reads: Reads, headroom: float) -> float | None:
    """Estimate how many times larger the float inputs must be to cause an overflow.

    Return None if no tensor grows with the inputs.
    """
    gains, exponents = [], plan.exponents
    for node in map(stats.model.nodes.__getitem__, stats.structure.rules.keys() - plan.pinned):
        for slot in stats.structure.typed_slots(node):
            found = stats.ranges.get(tensor_at(node, slot))
            if found and not _is_clipped(stats, node, slot, exponents, reads):
                limit = math.ldexp(plan.format.largest, _exponent(node, slot, exponents, reads))
                gains.append(overflow_gain(found, limit, headroom))
    grows = any(found.growth > 1 for found in stats.ranges.values())
    return min(gains, default=math.inf) if grows else None


def accumulator_excess(stats: Statistics, name: str, exponents: Mapping[str, int]) -> int:
    """Count the bits by which a node's accumulator may exceed the range. The minimum is -2."""
    node = stats.model.nodes[name]
    hidden = (held.least_exponent for held in held_values(stats, node, 1.0) if held.hidden)
    return max(max(hidden, default=-99) - exponents.get(node.outputs[0], 0), -2)
