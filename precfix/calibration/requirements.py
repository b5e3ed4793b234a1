"""Find the largest and the smallest magnitude that each operand and result must represent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from precfix.calibration.ranges import Ranges, peak_of, subsample
from precfix.calibration.special_constants import SpecialConstants, divisor_operand
from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import MOVEMENT, NORMS, power_of
from precfix.model.precision.scaling_rules import slots, tensor_at

# Operators whose result has an absolute error no smaller than that of their operands.
_ADDITIVE = MOVEMENT | {"Add", "Sub", "Sum", "Min", "Max", "Clip", "Cast", "Neg", "Abs", "Relu"}
_SUMS = frozenset({"ReduceSum", "ReduceL1"})
_BIAS_SLOTS = {"Conv": 2, "ConvTranspose": 2, "Gemm": 2, "BatchNormalization": 2}


@dataclass(frozen=True)
class Requirement:
    """The range that one operand needs.

    `finest` is the smallest magnitude that needs the format's full precision.
    """

    peak: float
    finest: float
    constant: bool = False


# By node and slot. Nodes that no sample reached have no entries for their computed tensors.
Requirements = Mapping[tuple[str, int], Requirement]


def find_requirements(model: Model, ranges: Ranges, specials: SpecialConstants) -> Requirements:
    """Return the range that each operand and result needs.

    The graph is walked backwards, because whether small values matter depends on how they are used.
    For example, small squares matter if their mean is a divisor, but a small bias does not.
    """

    @cache
    def constant(name: str) -> tuple[float, float, float]:
        values = model.weights[name].array()
        sizes = np.abs(subsample(values)).astype(np.float64)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if not sizes.size:
            return peak_of(values), math.inf, math.inf
        return peak_of(values), float(np.sqrt(np.mean(sizes**2))), float(sizes.min())

    requirements: dict[tuple[str, int], Requirement] = {}
    finest = {name: ranges[name].typical for name in model.graph.outputs if name in ranges}
    for node in reversed(list(model.nodes.values())):
        if node.kind in SHAPE_READERS:
            continue
        for slot in slots(node):
            name = tensor_at(node, slot)
            if slot < 0 and name in ranges:
                seen = ranges[name]
                requirements[node.name, slot] = Requirement(
                    seen.peak, finest.get(name, seen.typical)
                )
            elif slot >= 0 and name in ranges:
                wanted = _inherited(model, node, slot, finest, ranges)
                wanted = wanted or _own(model, node, slot, ranges)
                finest[name] = min(finest.get(name, math.inf), wanted)
                requirements[node.name, slot] = Requirement(ranges[name].peak, wanted)
            elif (node.name, slot) in specials.uses:
                continue
            elif name in model.weights and model.is_float(name):
                peak, usual, least = constant(name)
                wanted = _constant_need(model, node, slot, usual, least, finest)
                requirements[node.name, slot] = Requirement(peak, wanted, constant=True)
    return requirements


def _own(model: Model, node: Node, slot: int, ranges: Ranges) -> float:
    seen = ranges[node.operands[slot]]
    if divisor_operand(model, node) == slot:
        return seen.least
    return seen.weakest_row if node.kind in NORMS and slot == 0 else seen.typical


def _inherited(
    model: Model, node: Node, slot: int, finest: Mapping[str, float], ranges: Ranges
) -> float | None:
    """Return the `finest` magnitude that an operand inherits from the node's result, if any."""
    out, name = node.outputs[0], node.operands[slot]
    wanted = finest.get(out, math.inf)
    if not math.isfinite(wanted) or out not in ranges or node.bodies:
        return None
    terms = max(1.0, ranges[name].size / max(1, ranges[out].size))
    if node.kind in _ADDITIVE or node.kind == "ReduceMean":
        return wanted
    if node.kind in _SUMS:
        return wanted / terms
    if node.kind == "ReduceL2":
        return wanted / math.sqrt(terms)
    if node.kind == "ReduceSumSquare":
        return math.sqrt(wanted / terms)
    power = power_of(model, node)
    if power and 0.25 <= power <= 2:
        return float(wanted ** (1 / power))
    if node.kind == "Mul" and (factor := model.scalar(node.inputs[1 - slot])):
        return wanted / abs(factor) if math.isfinite(factor) else None
    return None


def _constant_need(
    model: Model, node: Node, slot: int, usual: float, least: float, finest: Mapping[str, float]
) -> float:
    if divisor_operand(model, node) == slot:
        return least
    if node.kind == "BatchNormalization" and slot == 4:
        return float(max(least, node.attribute("epsilon", 1e-5)))
    if node.kind == "BatchNormalization" and slot == 3:
        return math.inf  # the mean is only ever subtracted from the input
    added = node.kind in _ADDITIVE or slot == _BIAS_SLOTS.get(
        node.kind, 2 if node.kind in NORMS else None
    )
    return finest.get(node.outputs[0], usual) if added else usual
