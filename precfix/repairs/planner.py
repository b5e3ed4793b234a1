"""Turn exponents and a set of pins into a complete plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from precfix.analysis.reference import Observations
from precfix.plan import Placement, Plan, Rescale, Scale
from precfix.repairs.constants import constant_edits
from precfix.repairs.headroom import Load, crowded
from precfix.repairs.scaling import Reads, node_exponents, operand_exponents
from precfix.repairs.solver import Solution


@dataclass(frozen=True)
class Planner:
    """Makes the plans that share one set of scales and differ in their pins."""

    seen: Observations
    base: Plan
    solution: Solution
    headroom: float

    def plan(self, pins: Mapping[str, str]) -> Plan:
        """`pins` gives each FP32 node's reason. Constants are rewritten to suit."""
        placements = (Placement(name, pins[name]) for name in self.seen.model.nodes if name in pins)
        plan = replace(self._scaled, fp32_nodes=tuple(placements))
        return replace(plan, constants=constant_edits(self.seen, plan, self._reads))

    @cached_property
    def crowded(self) -> Mapping[str, Load]:
        """The nodes that lack headroom at these scales."""
        return crowded(self.seen, self.solution.exponents, self._reads, self.headroom)

    @cached_property
    def _scaled(self) -> Plan:
        return replace(self.base, scales=tuple(self._scales()), rescales=tuple(self._rescales()))

    @cached_property
    def _reads(self) -> Reads:
        return operand_exponents(self.seen.structure, self._scaled)

    def _scales(self) -> Iterator[Scale]:
        groups: dict[int, list[str]] = {}
        for name, exponent in self.solution.exponents.items():
            groups.setdefault(exponent, []).append(name)
        for exponent, tensors in groups.items():
            yield Scale(exponent, self._reason(exponent, tensors), tuple(tensors))

    def _reason(self, exponent: int, tensors: list[str]) -> str:
        ranges, target = self.seen.ranges, self.seen.structure.target
        known = [name for name in tensors if name in ranges]
        if known and exponent > 0:
            top = max(known, key=lambda name: ranges[name].peak)
            if ranges[top].peak > target.largest / self.headroom:
                return f"overflow: {top} peaks at {ranges[top].peak:.3g}"
            top = max(known, key=lambda name: ranges[name].accumulator)
            if ranges[top].accumulator > target.largest / self.headroom:
                return f"accumulator: sums inside {top} may reach {ranges[top].accumulator:.3g}"
        elif known:
            low = min(known, key=lambda name: min(ranges[name].typical, ranges[name].least))
            if (least := min(ranges[low].typical, ranges[low].least)) < target.smallest_normal:
                return f"underflow: {low} falls to {least:.3g}"
        return "carries a scale that other tensors need"

    def _rescales(self) -> Iterator[Rescale]:
        """Only the choices that the scales do not imply."""
        structure, solution = self.seen.structure, self.solution
        wanted: dict[str, dict[int, int]] = {}
        for (name, slot), exponent in solution.reads.items():
            wanted.setdefault(name, {})[slot] = exponent
        for name, reads in wanted.items():
            node, chosen = structure.model.nodes[name], dict[int, int]()
            while (found := node_exponents(structure, node, solution.exponents, chosen)) != reads:
                differing = [
                    s for s in reads if s not in chosen and (found or {}).get(s) != reads[s]
                ]
                if not differing:
                    break
                chosen[differing[0]] = reads[differing[0]]
            yield from (Rescale(name, slot, exponent) for slot, exponent in chosen.items())
