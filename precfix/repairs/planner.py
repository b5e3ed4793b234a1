"""Turn exponents and a choice of layers into a complete plan."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from precfix.calibration.statistics import Statistics
from precfix.calibration.stress import reaching
from precfix.plan import Layer, Plan, Rescale, RoundedWeight, Scale, grouped
from precfix.repairs.constants import constant_edits
from precfix.repairs.cost import Costs
from precfix.repairs.headroom import HeldValue, lacking_headroom, underflowing
from precfix.repairs.scaling import Reads, node_exponents, operand_exponents
from precfix.repairs.solver import Solution
from precfix.targets.precision import Precision


@dataclass(frozen=True)
class Quantization:
    """The fused `groups` that run in INT8 unless a plan lists them otherwise, and their settings.

    `outputs` says whether they also store their outputs in INT8.
    """

    groups: tuple[tuple[str, ...], ...]
    ranges: Mapping[str, float]
    outputs: bool
    weights: tuple[RoundedWeight, ...] = ()


@dataclass(frozen=True)
class Planner:
    """Makes the plans that share one set of scales and differ in their layers."""

    stats: Statistics
    base: Plan
    solution: Solution
    headroom: float
    costs: Costs
    int8: Quantization | None = None

    @cached_property
    def int8_groups(self) -> Mapping[str, tuple[str, ...]]:
        """The fused group of each node that can run in INT8."""
        return {name: names for names in (self.int8.groups if self.int8 else ()) for name in names}

    def plan(self, layers: Mapping[str, Layer]) -> Plan:
        """Make the plan with these layers. Constants are rewritten to suit the layers."""
        device, fused = self.base.device, self.int8.groups if self.int8 else ()
        whole = (names for names in fused if layers.keys().isdisjoint(names))
        layers = {
            **layers,
            **{n: Layer(n, "speed", Precision.INT8, device) for ns in whole for n in ns},
        }
        listed = (layers[name] for name in self.stats.model.nodes if name in layers)
        groups = grouped(replace(x, device="gpu") if x.device != device else x for x in listed)
        plan = replace(self._scaled, layers=tuple(chain.from_iterable(groups.values())))
        if self.int8 and plan.int8:
            plan = self._quantized(plan, self.int8)
        if not plan.int8 and not plan.weights_in_use:
            plan = replace(plan, fitted_to=())
        return replace(plan, constants=constant_edits(self.stats, plan, self.reads))

    def _quantized(self, plan: Plan, int8: Quantization) -> Plan:
        nodes = map(self.stats.model.nodes.__getitem__, plan.int8)
        touched = {name for node in nodes for name in node.inputs + node.outputs}
        ranges = {name: value for name, value in int8.ranges.items() if name in touched}
        weights = (*plan.rounded_weights, *int8.weights)
        return replace(plan, int8_ranges=ranges, int8_outputs=int8.outputs, rounded_weights=weights)

    @cached_property
    def lacking_headroom(self) -> Mapping[str, HeldValue]:
        """The nodes that lack headroom at these scales."""
        return lacking_headroom(self.stats, self.solution.exponents, self.reads, self.headroom)

    @cached_property
    def unfit(self) -> Mapping[str, str]:
        """The nodes whose values do not fit the format at these scales, each with the reason."""
        small = underflowing(self.stats, self.solution.exponents, self.reads)
        large = {
            k: "accumulator" if v.hidden else "overflow" for k, v in self.lacking_headroom.items()
        }
        return dict.fromkeys(small, "underflow") | large

    def covered_ranges(self, pinned: Collection[str]) -> dict[str, bool]:
        """Tell, for each common input range that was tested, whether it causes no overflow."""
        stats, found = self.stats, {}
        bare = {name: replace(each, reach=0.0) for name, each in stats.ranges.items()}
        for label, peaks in stats.input_ranges.items():
            wider = replace(stats, ranges=reaching(bare, peaks, 1.0))
            tight = lacking_headroom(wider, self.solution.exponents, self.reads, 1.0)
            found[label] = all(name in pinned for name in tight)
        return found

    @cached_property
    def _scaled(self) -> Plan:
        return replace(self.base, scales=tuple(self._scales()), rescales=tuple(self._rescales()))

    @cached_property
    def reads(self) -> Reads:
        return operand_exponents(self.stats.structure, self._scaled)

    def _scales(self) -> Iterator[Scale]:
        groups: dict[int, list[str]] = {}
        for name, exponent in self.solution.exponents.items():
            groups.setdefault(exponent, []).append(name)
        for exponent, tensors in groups.items():
            yield Scale(exponent, self._reason(exponent, tensors), tuple(tensors))

    def _reason(self, exponent: int, tensors: list[str]) -> str:
        ranges, target = self.stats.ranges, self.stats.structure.target
        known = [name for name in tensors if name in ranges]
        if known and exponent > 0:
            top = max(known, key=lambda name: ranges[name].peak)
            if ranges[top].peak > target.largest / self.headroom:
                return f"overflow: {top} peaks at {ranges[top].peak:.3g}"
            top = max(known, key=lambda name: ranges[name].reach)
            if ranges[top].reach > target.largest:
                return f"overflow: {top} may reach {ranges[top].reach:.3g} beyond the samples"
            top = max(known, key=lambda name: ranges[name].accumulator)
            if ranges[top].accumulator > target.largest / self.headroom:
                return f"accumulator: sums inside {top} may reach {ranges[top].accumulator:.3g}"
        elif known:
            low = min(known, key=lambda name: min(ranges[name].typical, ranges[name].least))
            if (least := min(ranges[low].typical, ranges[low].least)) < target.smallest_normal:
                return f"underflow: {low} falls to {least:.3g}"
        return "carries a scale that other tensors need"

    def _rescales(self) -> Iterator[Rescale]:
        """Yield the operand exponents that cannot be derived from the tensors' scales."""
        structure, solution = self.stats.structure, self.solution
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
