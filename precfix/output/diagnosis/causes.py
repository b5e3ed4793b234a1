"""Find the nodes at which reduced precision first fails, and the nodes downstream of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from precfix.calibration.ranges import SUMMING, Range, peak_of
from precfix.calibration.special_constants import SpecialConstants, find_guards
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Node
from precfix.model.graph.weights import Weight
from precfix.results import Cause, Fault

# Underflow is reported once the significant values have lost this many bits.
_BITS_LOST = 5


def range_faults(
    stats: Statistics, specials: SpecialConstants, headroom: float, *, underflow: bool
) -> Iterator[Fault]:
    """Yield at most one fault per node, in graph order.

    Most underflow is harmless, so the caller sets `underflow` only if it was found to matter.
    """
    finder = _Finder(stats, specials, headroom)
    for name in stats.structure.rules:
        node = stats.model.nodes[name]
        fault = finder.constant(node) or finder.overflow(node) or finder.accumulator(node)
        if fault := fault or (finder.underflow(node) if underflow else None):
            yield fault


def rounding_fault(stats: Statistics, node: Node) -> Fault:
    """Describe a node that needs higher precision although its values are in range."""
    target = stats.structure.target
    tensor = next((name for name in (*node.outputs, *node.inputs) if name in stats.ranges), "")
    peak, share = stats.ranges.get(tensor, Range()).peak, None
    if (values := stats.subsamples.get(tensor)) is not None and values.size:
        share = float(np.mean(Weight.of(values).cast(target.onnx_type).array() != values))
    detail = f"its values are in range, but rounding them to {target.label} breaks the outputs"
    return Fault(node.name, node.op, "rounding", peak, share, detail)


def exactness_faults(stats: Statistics) -> Iterator[Fault]:
    """Yield one fault for each reason that values must be exact, at the first affected node."""
    for reason, name in {why: name for name, why in reversed(list(stats.exact.items()))}.items():
        fault = rounding_fault(stats, stats.model.nodes[name])
        yield replace(fault, cause="exactness", share=None, detail=reason)


def inheritors(stats: Statistics, faults: list[Fault]) -> tuple[str, ...]:
    """List the nodes downstream of the faults.

    A lack of headroom has not corrupted any values yet, so it does not affect later nodes.
    """
    model, roots = stats.model, {fault.node for fault in faults}
    damaging = (model.nodes[fault.node] for fault in faults if fault.cause != "headroom")
    damaged = model.downstream(name for node in damaging for name in node.outputs)
    return tuple(
        name
        for name, node in model.nodes.items()
        if name not in roots and damaged.intersection(node.outputs)
    )


class _Finder:
    def __init__(self, stats: Statistics, specials: SpecialConstants, headroom: float) -> None:
        self._stats, self._model, self._headroom = stats, stats.model, headroom
        self._format = stats.structure.target
        self._epsilons = {guard.use for guard in find_guards(stats.model)}
        self._masks = {use for group in specials.masks for use in group.uses}
        self._bounds = set(specials.bounds)
        rare = {name: found.reach for name, found in stats.ranges.items()}
        self._beyond: dict[str, Mapping[str, float]] = {"table rows that no sample looks up": rare}
        self._beyond |= {f"{label} inputs": peaks for label, peaks in stats.input_ranges.items()}

    def _fault(
        self, node: Node, cause: Cause, peak: float, share: float | None, detail: str
    ) -> Fault:
        return Fault(node.name, node.op, cause, peak, share, detail)

    def constant(self, node: Node) -> Fault | None:
        for slot in self._stats.structure.typed_slots(node):
            weight = self._model.weights.get(node.operands[slot]) if slot >= 0 else None
            use, label = (node.name, slot), self._format.label
            if weight is None or (use in self._bounds and use not in self._epsilons):
                continue  # a bound that becomes infinite is harmless
            requirement = self._stats.requirements.get(use)
            peak = requirement.peak if requirement else peak_of(weight.array())
            name = node.operands[slot]
            if peak > self._format.largest:
                sizes = np.abs(weight.array())
                share = float(np.mean((sizes > self._format.largest) & np.isfinite(sizes)))
                kind = "mask" if use in self._masks else "constant"
                detail = f"the {kind} '{name}' becomes infinite in {label}"
                return self._fault(node, "constant", peak, share, detail)
            if use in self._epsilons and peak <= self._format.smallest / 2:
                detail = f"the epsilon '{name}' rounds to zero in {label}, so an all-zero row fails"
                return self._fault(node, "constant", peak, 1.0, detail)
        return None

    def overflow(self, node: Node) -> Fault | None:
        ranges, largest = self._stats.ranges, self._format.largest
        arriving = [name for name in node.operands if name in ranges]
        # Blame this node for an operand that comes from a model input or from an FP32 node.
        owned = [name for name in arriving if not self._is_reduced(name)]
        inherited = max((ranges[n].peak for n in arriving if n not in owned), default=0.0)
        known = [name for name in (*owned, *node.outputs) if name in ranges]
        if not known:
            return None
        name = max(
            known,
            key=lambda tensor: (
                ranges[tensor].peak > largest and tensor in owned,
                ranges[tensor].peak,
            ),
        )
        stats, what = ranges[name], f"its input '{name}'" if name in owned else "its output"
        if stats.peak > largest >= inherited:
            detail = f"{what} exceeds {largest:.6g}"
            return self._fault(
                node, "overflow", stats.peak, stats.overflowing / stats.count, detail
            )
        if stats.peak > largest / self._headroom >= inherited:
            detail = f"{what} overflows if it grows {largest / stats.peak:.1f} times"
            return self._fault(node, "headroom", stats.peak, None, detail)
        for inputs, peaks in self._beyond.items():
            before = max((peaks.get(n, 0.0) for n in arriving if n not in owned), default=0.0)
            if peaks.get(name, 0.0) > largest >= before:
                detail = f"{what} overflows on {inputs}"
                return self._fault(node, "headroom", peaks[name], None, detail)
        return None

    def _is_reduced(self, tensor: str) -> bool:
        producer = self._model.producers.get(tensor)
        return producer is not None and producer.name in self._stats.structure.rules

    def accumulator(self, node: Node) -> Fault | None:
        ranges, largest = self._stats.ranges, self._format.largest
        result = ranges.get(node.outputs[0])
        around = (ranges[name].peak for name in (*node.inputs, *node.outputs) if name in ranges)
        if not result or result.accumulator <= largest or max(around) > largest / self._headroom:
            return None
        verb = "may reach" if node.kind in SUMMING else "reaches"
        detail = f"its accumulator {verb} {result.accumulator:.3g}, although its output fits"
        return self._fault(node, "accumulator", result.accumulator, None, detail)

    def underflow(self, node: Node) -> Fault | None:
        edge = self._format.smallest_normal / 2**_BITS_LOST
        low = {
            slot: requirement
            for slot in self._stats.structure.typed_slots(node)
            if (requirement := self._stats.requirements.get((node.name, slot)))
            and requirement.peak
            and requirement.finest < edge
        }
        ranges = self._stats.ranges
        inherited = (node.operands[slot] for slot in low if slot >= 0)
        if any(self._is_reduced(n) and ranges[n].subnormal for n in inherited if n in ranges):
            return None
        for slot, requirement in low.items():
            name = node.operands[slot] if slot >= 0 else node.results[~slot]
            stats = ranges.get(name)
            if stats.subnormal if stats else requirement.peak < math.sqrt(edge):
                what = f"its input '{name}'" if slot >= 0 else "its output"
                detail = f"{what} needs values down to {requirement.finest:.2g}, which underflow"
                share = stats.subnormal / stats.count if stats else None
                return self._fault(node, "underflow", requirement.peak, share, detail)
        return None
